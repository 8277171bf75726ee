//! Listen, connect and give traffic indicators through Pacer.
