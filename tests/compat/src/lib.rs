//! The guard on what is released. It builds each release from the git history, and checks that today's code still
//! works with its peers, its files and its programs. [`release::RELEASES`] lists them.
//!
//! These tests are about compatibility and not timing, so their classes have delays that a busy machine can keep.

mod c;
mod command_line;
mod compare;
mod files;
mod kernel_module;
mod memory;
mod provider;
mod release;
mod rust;
mod tunnel;

use std::path::PathBuf;

use anyhow::Result;
use pacer_build::tools::{self, GCC, GIT, STRIP, TAR};
use pacer_rig::pacer::Pacer;
use pacer_rig::runner::{BUILD_TIME_LIMIT, Group, Suite, Test};
use pacer_rig::scratch::Scratch;
use pacer_rig::system;

use self::release::{RELEASES, Release};

/// The `pacer` command of the newest release, for a benchmark to compare with.
pub fn released_pacer() -> Result<Pacer> {
    RELEASES[RELEASES.len() - 1].pacer()
}

/// `cargo xtask test compat`.
pub const SUITE: Suite = Suite {
    name: "compat",
    about: "Today's code with each release's peers, files and programs (the first run builds them from git)",
    require,
    groups,
};

/// A test of two versions in two roles. It runs twice, with the release in each.
type Pairing = fn(&Scratch, &Pacer, &Pacer) -> Result<()>;
/// A test that holds today's command to what the released one does.
type Comparison = fn(&Versions<'_>) -> Result<()>;

/// The roles, what is tested, and the test.
const PAIRINGS: [([&str; 2], &str, Pairing); 6] = [
    (["client", "server"], "an exchange class", tunnel::exchange),
    (["client", "server"], "an extension and an overrun", tunnel::overruns),
    (["client", "server"], "a steady class, with key renewals", tunnel::steady),
    (["client", "server"], "a leased class, through SOCKS", tunnel::socks),
    (["serve", "provider's shaper"], "inward and outward tunnels", provider::tunnels),
    (["provider's commands", "supervisor"], "add, list, remove and drain", provider::commands),
];

const COMPARISONS: [(&str, Comparison); 14] = [
    ("its client, today's server: classes with options", tunnel::options),
    ("today's serve, its provider's shaper: classes with options", provider::options),
    ("today's client, its server: cells that are too large", tunnel::large_cells),
    ("keys and classes", files::keys_and_classes),
    ("the classes that init, cluster and profile write", files::written_classes),
    ("maps", files::maps),
    ("record logs", files::record_logs),
    ("lists of sizes, segments and URLs", files::profiler_inputs),
    ("shaper.toml for a VM", files::vm_settings),
    ("shaper.toml, tenants.toml and usage records", provider::stored_state),
    ("the least memory of a hosted tenant", memory::hosted),
    ("the least memory of a VM and its tenants", memory::in_vm),
    ("subcommands and flags", command_line::flags),
    ("the JSON of status and audit", command_line::json_keys),
];

/// The two commands that a test compares, and a directory for their files.
struct Versions<'a> {
    released: &'a Pacer,
    today: &'a Pacer,
    scratch: &'a Scratch,
}

/// Builds each release into the cache, so that the suite finds it there.
pub fn build_releases() -> Result<()> {
    RELEASES.iter().try_for_each(|release| release.pacer().and_then(|_| release.rustdoc()).map(drop))
}

/// The directory with the latest release's Debian packages.
pub fn released_packages() -> Result<PathBuf> {
    let [.., latest] = RELEASES;
    latest.packages()
}

fn require() -> Result<()> {
    system::require()?;
    tools::require(&[GCC, GIT, STRIP, TAR])
}

fn groups() -> Vec<Group> {
    RELEASES.into_iter().flat_map(groups_for).collect()
}

/// Any test may be the one that has to build the release, so each has the time limit of a build.
fn groups_for(release: Release) -> [Group; 3] {
    let name = |what: &str| format!("compat {}: {what}", release.version);
    let interfaces = [
        Test::new(name("the Rust interface"), move || rust::check(release)),
        Test::new(name("the C headers' constants, layouts and prototypes"), move || c::headers(release)),
        Test::new(name("the packaged shaper.toml"), move || files::packaged_settings(release)),
        Test::new(name("the C programs"), move || c::programs(release)),
    ];

    let mut processes = Vec::new();
    for ([first, second], what, test) in PAIRINGS {
        processes
            .push(Test::with_pacer(name(&format!("its {first}, today's {second}: {what}")), move |today| {
                Scratch::with(|scratch| test(scratch, &release.pacer()?, today))
            }));
        processes
            .push(Test::with_pacer(name(&format!("today's {first}, its {second}: {what}")), move |today| {
                Scratch::with(|scratch| test(scratch, today, &release.pacer()?))
            }));
    }
    for (what, test) in COMPARISONS {
        processes.push(Test::with_pacer(name(what), move |today| {
            Scratch::with(|scratch| test(&Versions { released: &release.pacer()?, today, scratch }))
        }));
    }

    let module = Test::with_pacer(
        name("its kernel module with today's shaping VM, and its serve with today's module"),
        move |today| Scratch::with(|scratch| kernel_module::check(scratch, release, today)),
    );
    let may_build = |test: Test| test.time_limit(BUILD_TIME_LIMIT);
    [
        Group::serial(interfaces.map(may_build)),
        Group::parallel(processes.into_iter().map(may_build)),
        Group::serial([may_build(module)]),
    ]
}
