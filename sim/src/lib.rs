//! Both ends of Pacer and a faulty network on a virtual clock.
