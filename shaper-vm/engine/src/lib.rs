//! The Pacer shaper's logic: tunnels, schedules, congestion control and sealing.
