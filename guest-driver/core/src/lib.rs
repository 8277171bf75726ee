//! The guest's side of a Pacer tunnel: flows, padding, retransmission and flow control.
