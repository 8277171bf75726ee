//! Builds, packages, tests, demos and benchmarks of the Pacer workspace. Run `cargo xtask --help`.

mod bench;
mod demo;
mod dist;
mod module;
mod test;

use std::process::ExitCode;

use clap::Parser;
use pacer_build::{cross, image, linux};
use pacer_e2e::soak;

/// Builds, packages, tests, demos and benchmarks of the Pacer workspace.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Check formatting and lints and run the tests
    Test(test::Options),
    /// Serve a small site plain and through Pacer, and show what an observer learns
    Demo(demo::Options),
    /// Measure speed, memory and leaks, each beside its peer
    Bench(bench::Options),
    /// Run many tenants and tunnels for minutes while processes are killed, and check every byte
    Soak(soak::Options),
    /// Build the Debian packages and the container image, and print their paths
    Dist(dist::Options),
    /// Build the client for Windows, and print the path of pacer.exe
    Windows,
    /// Build the image of the shaping VM, and print its directory
    Image,
    /// Build the Linux kernel and unpack the QEMU that the tests boot, into the cache
    Linux,
    /// Build the guest driver, and print the path of pacer.ko
    Module(module::Options),
}

fn main() -> ExitCode {
    run(Task::parse()).unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

fn run(task: Task) -> anyhow::Result<ExitCode> {
    match task {
        Task::Test(options) => return test::run(&options),
        Task::Demo(options) => demo::run(&options)?,
        Task::Bench(options) => bench::run(&options)?,
        Task::Soak(options) => soak::run(&options)?,
        Task::Dist(options) => dist::run(&options)?,
        Task::Windows => cross::run()?,
        Task::Image => image::run()?,
        Task::Linux => linux::run()?,
        Task::Module(options) => module::run(&options)?,
    }
    Ok(ExitCode::SUCCESS)
}
