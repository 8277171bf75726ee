//! Whether launch times are honoured, for a shaper that is set to use them.

use std::collections::BTreeSet;
use std::net::IpAddr;

use pacer_hosted::LaunchSupport;

use super::report::{Finding, Report, Verdict};

const LAUNCH_TIME: &str = "launch time";

/// For the addresses of a provider's tenants.
pub(super) fn check_tenants(addresses: &BTreeSet<IpAddr>, report: &mut Report) {
    if addresses.is_empty() {
        let fix = "add a [tenant.NAME] to the file; the shaper checks each tenant that is added later";
        report.add(LAUNCH_TIME, Finding::skipped("no tenant's address says which interface to check", fix));
    }
    for &address in addresses {
        check(address, report);
    }
}

/// Returns whether a shaper would start at this address.
pub(super) fn check(address: IpAddr, report: &mut Report) -> bool {
    let finding = match LaunchSupport::check(address) {
        Ok(support) if support.is_offloaded() => {
            Finding::ok(format!("{support}; the NIC's own wait is not measured"))
        }
        Ok(support) => Finding::warning(
            format!("{support}, but a timer's jitter can show more than the shaper's spin"),
            "turn on the offload, or remove `launch_time` from [shaper]",
        ),
        Err(error) => Finding::failure(error.problem, error.fix + ", or remove `launch_time` from [shaper]"),
    };
    let starts = finding.verdict != Verdict::Failure;
    report.add(LAUNCH_TIME, finding);
    starts
}
