//! `connect --stdio`, with the test at both ends of its pipes.

use std::io::{Read, Write};
use std::net::{Shutdown, UdpSocket};
use std::process::{Child, Stdio};

use rustix::process::{Pid, Signal, kill_process};

use crate::rig::{Home, Rig, expect, expect_end, expect_reset, pattern, refuses};

fn spawn(rig: &Rig, class: &str) -> Child {
    let mut command = rig.home.command(&format!(
        "connect {} --key alice.key --config client.toml --stdio --class {class}",
        rig.serve.address
    ));
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

#[test]
fn all_output_arrives_after_input_has_ended_and_nothing_is_logged() {
    let rig = Rig::new("default");
    for class in ["large", "steady"] {
        let mut child = spawn(&rig, class);
        child.stdin.take().unwrap().write_all(b"?").unwrap();
        let mut server = rig.accept();
        expect(&server, b"?");
        server.write_all(&pattern(300_000)).unwrap();
        server.shutdown(Shutdown::Write).unwrap();
        let output = child.wait_with_output().unwrap();
        assert_eq!(String::from_utf8_lossy(&output.stderr), "");
        assert!(output.status.success() && output.stdout == pattern(300_000));
        expect_end(&server, b"");
    }
}

#[test]
fn all_input_arrives_after_output_has_ended() {
    let rig = Rig::new("default");
    let mut child = spawn(&rig, "steady");
    let mut server = rig.accept();
    server.write_all(b"hello").unwrap();
    server.shutdown(Shutdown::Write).unwrap();
    let mut output = Vec::new();
    child.stdout.take().unwrap().read_to_end(&mut output).unwrap();
    assert_eq!(output, b"hello");
    child.stdin.take().unwrap().write_all(&pattern(300_000)).unwrap();
    expect_end(&server, &pattern(300_000));
    assert!(child.wait().unwrap().success());
}

#[test]
fn a_failed_flow_is_a_failed_command() {
    let rig = Rig::new("default");
    let mut child = spawn(&rig, "default");
    let mut input = child.stdin.take().unwrap();
    input.write_all(b"?").unwrap();
    let mut server = rig.accept();
    server.write_all(&pattern(50_000)).unwrap();
    let output = child.wait_with_output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stderr).contains("overran its class"), "{output:?}");
}

#[test]
fn a_signal_is_no_clean_end() {
    let rig = Rig::impatient("default");
    for signal in [Signal::TERM, Signal::HUP] {
        let mut child = spawn(&rig, "steady");
        let (_input, server) = (child.stdin.take(), rig.accept());
        kill_process(Pid::from_child(&child), signal).unwrap();
        assert_eq!(child.wait().unwrap().code(), Some(1));
        expect_reset(&server);
    }
}

#[test]
fn it_gives_up_without_a_tunnel() {
    let (home, silent) = (Home::new(), UdpSocket::bind("127.0.0.1:0").unwrap());
    let line = format!("connect {} --key alice.key --stdio", silent.local_addr().unwrap());
    refuses(&home, &format!("{line} --socks"), "cannot be used with");
    refuses(&home, &format!("{line} --listen 127.0.0.1:0"), "cannot be used with");
    refuses(&home, &line, "error: no tunnel to");
}
