//! The checks for `--tun`.

use pacer_abi::{Class, Schedule};
use pacer_proxy::{DeviceName, check_tun_device};

use super::checks::{CONFIGURATION, DEVICE};
use super::report::{Finding, Report};

pub(super) fn check_device(name: &DeviceName, report: &mut Report) {
    let finding = match check_tun_device(name) {
        Ok(()) => Finding::ok(format!("this user can have the TUN device {name}")),
        Err(error) if error.is_busy => {
            Finding::warning(error.problem, format!("unless that is Pacer, {}", error.fix))
        }
        Err(error) => Finding::failure(error.problem, error.fix),
    };
    report.add(DEVICE, finding);
}

/// Fails unless one of the classes can carry IP traffic.
pub(super) fn check_classes(classes: &[Class], report: &mut Report) {
    if !classes.iter().any(|class| matches!(class.schedule, Schedule::Steady(_))) {
        let fix = "add one with `steady = true`, and name it with `connect --class`";
        report.add(CONFIGURATION, Finding::failure("--tun needs a steady class", fix));
    }
}
