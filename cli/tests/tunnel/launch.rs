//! `launch_time` where it is not honoured. The system suite has a kernel that honours it.

use std::fs;

use crate::doctor::expect;
use crate::rig::{Home, SERVE, backend, refuses};

const PROBLEM: &str = "lo queues with noqueue, which ignores launch times";

#[test]
fn launch_time_is_refused_on_a_queue_that_ignores_it() {
    let (home, backend) = (Home::new(), backend());
    let classes = fs::read_to_string(home.path("classes.toml")).unwrap();
    fs::write(home.path("classes.toml"), classes.replace("spin = false", "launch_time = true")).unwrap();
    let serve = format!("{SERVE} --to {}", backend.local_addr().unwrap());
    refuses(&home, &serve, &format!("{PROBLEM}: with `tc qdisc`, put etf under mqprio or prio"));
    expect(&home, &serve, &[("FAIL", PROBLEM)]);
}
