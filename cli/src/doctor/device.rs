//! Whether `--device` leads to a live shaper.

use std::io::ErrorKind;
use std::path::Path;

use pacer_user::Route;

use super::checks::DEVICE;
use super::report::{Finding, Report};

pub(super) async fn check(device: &Path, report: &mut Report) {
    let name = device.display();
    let found = match pacer_user::examine(device).await {
        Ok(found) => found,
        Err(error) if error.kind() == ErrorKind::ResourceBusy => {
            let fix =
                "unless that is the one being checked, stop it: without pacer.ko a region serves one program";
            return report.add(DEVICE, Finding::warning(format!("another program is using {name}"), fix));
        }
        Err(error) => {
            // These errors end with their fix.
            let message = error.to_string();
            let (text, fix) = message.split_once("; ").unwrap_or((&message, "correct that, or --device"));
            return report.add(DEVICE, Finding::failure(text, fix));
        }
    };
    report.add(DEVICE, Finding::ok(format!("this user can use {name}, through {}", found.route)));
    let shaper = match found.has_shaper {
        true => Finding::ok("a shaper serves its region"),
        false => Finding::failure(
            "no shaper serves its region",
            "ask the provider whether the shaper runs; one that has made new regions needs this machine restarted",
        ),
    };
    report.add(DEVICE, shaper);
    if matches!(found.route, Route::Driver(_)) && !found.is_write_back {
        let fix = "put the device behind a PCIe root port with pref64-reserve=2G";
        report.add(DEVICE, Finding::warning("the driver maps the region uncached, which is slow", fix));
    }
}
