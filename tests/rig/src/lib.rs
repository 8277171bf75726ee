//! What the end-to-end suites, the benchmarks and the demo share: hosts, servers, observers and the test
//! [`runner`]. The builds, the cache and the outside tools are in `pacer-build`.
//!
//! Whatever starts a process, a thread or a namespace ends it when dropped.

pub mod admin;
pub mod audit;
pub mod capture;
pub mod chromium;
pub mod compare;
pub mod curl;
pub mod debian;
pub mod domain;
pub mod emulated;
mod emulator;
pub mod figure;
pub mod http;
pub mod initramfs;
pub mod iperf;
pub mod kubernetes;
pub mod machine;
pub mod netns;
pub mod nginx;
pub mod pacer;
pub mod path;
pub mod process;
pub mod provider;
pub mod qmp;
pub mod recipe;
pub mod relay;
pub mod rig;
pub mod runner;
pub mod scratch;
pub mod shape;
pub mod stats;
pub mod system;
mod tap;
pub mod tcp;
mod tcpdump;
pub mod transfer;
pub mod wine;
pub mod wire;

/// Fails unless this process is root, and says how to repeat its `cargo xtask` command as root.
pub fn require_root() -> anyhow::Result<()> {
    let task = std::env::args().skip(1).collect::<Vec<_>>().join(" ");
    anyhow::ensure!(
        nix::unistd::geteuid().is_root(),
        "this makes network namespaces, which needs root. Run: sudo -E env \"PATH=$PATH\" cargo xtask {task}"
    );
    Ok(())
}
