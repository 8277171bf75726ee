//! The Hermit kernel as one object file. All that depends on its version is here.
//!
//! 0.11.0 is the newest version whose source is in the registry. It is built without PCI and networking, so
//! the application owns every device.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

use super::toolchain::{Toolchain, cross};
use crate::cache::fresh;
use crate::command::CommandExt;
use crate::workspace;

const VERSION: &str = "0.11.0";
const SHA256: &str = "e5a914a929e843e539267f5f8d1b6b53add9587db6caa5547b7bff16edba8e03";
pub(super) const FEATURES: &str = "acpi,fsgsbase,smp";
pub(super) const TARGET: &str = "x86_64-unknown-none";

const ENVIRONMENT: [(&str, &str); 3] = [
    ("RUSTFLAGS", "-Zmutable-noalias=no -Awarnings"),
    ("HERMIT_LOG_LEVEL_FILTER", "error"),
    ("NO_COLOR", "1"),
];

/// The kernel's own `core`, allocator and soft-float routines must not meet the application's. Its entropy
/// call is hidden too: without RDSEED it returns a 31-bit generator's output and reports success.
const EXPORTS: [&str; 3] = ["_start", "sys_*", "!sys_read_entropy"];

const APIC: &str = "src/arch/x86_64/kernel/apic.rs";
const PROCESSOR: &str = "src/arch/x86_64/kernel/processor.rs";
const SCHEDULER: &str = "src/scheduler/mod.rs";
const SWITCH: &str = "src/arch/x86_64/kernel/switch.rs";

/// Changes to the source: a file, a text that it must contain, and the replacement.
const EDITS: &[(&str, &str, &str)] = &[
    // It was written for an older compiler and linker.
    ("src/arch/x86_64/kernel/start.rs", "#[naked]", "#[unsafe(naked)]"),
    (SWITCH, "#[naked]", "#[unsafe(naked)]"),
    ("src/arch/x86_64/kernel/scheduler.rs", "#[naked]", "#[unsafe(naked)]"),
    ("build.rs", r#".arg("--oformat=binary")"#, r#".arg("--oformat=binary").arg("--image-base=0")"#),
    // The time of the build would go into the image.
    ("src/fs/mod.rs", "build_time::build_time_utc!()", r#""""#),
    // Sleeps under 10 ms would spin.
    ("src/syscalls/tasks.rs", "if usecs >= 10_000 {", "if usecs > 0 {"),
    // MWAIT does not sleep under emulation, and HLT does everywhere.
    (PROCESSOR, "FEATURES.supports_mwait\n", "false\n"),
    // An idle core would spin for a while before it halts.
    (SCHEDULER, "if backoff.is_completed() {", "if true {"),
    // Each system call, an allocation too, would turn interrupts on and leave them so. Its change of stack needs no
    // protection, since interrupts have a stack of their own.
    (SWITCH, r#""cli","#, ""),
    (SWITCH, r#""sti","#, ""),
    // A fault would end only its thread, and leave a VM that looks alive.
    (SCHEDULER, "core_scheduler().exit(-1)", "shutdown(1)"),
    // A core on its way to halting would miss a new thread, so always interrupt it.
    (APIC, "&& crate::scheduler::take_core_hlt_state(core_id_to_wakeup)", ""),
    // Transmitters wake each other with that interrupt alone. A futex would allocate, and holds a lock while it interrupts:
    // if the host then runs the woken vCPU in place of the waker, it spins for its whole time slice.
    (
        APIC,
        "pub fn wakeup_core(",
        r#"#[unsafe(export_name = "sys_wakeup_core")] pub extern "C" fn wakeup_core("#,
    ),
    // The same goes for this lock.
    (
        APIC,
        "= apic_ids[core_id_to_wakeup as usize];",
        "= apic_ids[core_id_to_wakeup as usize]; drop(apic_ids);",
    ),
    // If the host preempts the timer's calibration, every later sleep would be too long. Divide by the time
    // that really passed: the timer can then only be early, and the scheduler sets it again.
    (
        APIC,
        "let microseconds = 30_000;",
        "let microseconds = 10_000; let began = processor::get_timer_ticks();",
    ),
    (APIC, "CUR_COUNT))) / microseconds;", "CUR_COUNT))) / (processor::get_timer_ticks() - began);"),
    // Only the first core's timer has the calibrated divisor, so the others would wake 30 times in each sleep.
    (APIC, "// allow all interrupts", "local_apic_write(IA32_X2APIC_DIV_CONF, APIC_DIV_CONF_DIVIDE_BY_8);"),
    // The host knows the counter's frequency better than CPUID does.
    (PROCESSOR, "self.detect_from_fdt()", "self.detect_from_cmdline().or_else(|_e| self.detect_from_fdt())"),
];

/// The kernel's object file, built unless `cache` has it.
pub(super) fn object(toolchain: &Toolchain, cache: &Path) -> Result<PathBuf> {
    let mut recipe = DefaultHasher::new();
    (SHA256, FEATURES, ENVIRONMENT, EXPORTS, EDITS, include_str!("rustc.sh")).hash(&mut recipe);
    let object = cache.join(format!("hermit-{:016x}.o", recipe.finish()));
    if object.is_file() {
        return Ok(object);
    }

    eprintln!("building the Hermit kernel {VERSION}");
    let (source, built) = (cache.join("hermit"), cache.join("target/hermit"));
    unpack(toolchain, &source)?;
    edit(&source)?;
    toolchain
        .cargo(&source)?
        .envs(ENVIRONMENT)
        .args(["build", "--quiet", "--lib", "--no-default-features", "--features", FEATURES])
        .args(cross(TARGET, "core,alloc"))
        .arg("--target-dir")
        .arg(&built)
        .run()?;

    let partial = built.join("hermit.o");
    let archive = built.join(TARGET).join("release/libhermit.a");
    let mut link = toolchain.llvm("rust-lld");
    link.args(["-flavor", "gnu", "-r", "--whole-archive"]).arg(archive).arg("-o").arg(&partial).run()?;
    toolchain
        .llvm("llvm-objcopy")
        .args(["--wildcard", "--remove-section=.llvmbc", "--remove-section=.llvmcmd"])
        .args(EXPORTS.map(|symbol| format!("--keep-global-symbol={symbol}")))
        .arg(&partial)
        .run()?;
    fs::rename(partial, &object)?;
    Ok(object)
}

/// Has cargo download the crate, checks it, and unpacks it into `source`.
fn unpack(toolchain: &Toolchain, source: &Path) -> Result<()> {
    fresh(source)?;
    toolchain.cargo(source)?.args(["info", "--quiet", &format!("hermit-kernel@{VERSION}")]).read()?;
    let archive = workspace::downloaded("cache", &format!("hermit-kernel-{VERSION}.crate"))?;
    ensure!(
        super::sha256(&archive)? == SHA256,
        "{} is not the published crate: delete it and try again",
        archive.display()
    );
    Command::new("tar").args(["--strip-components=1", "-xmf"]).arg(archive).arg("-C").arg(source).run()
}

fn edit(source: &Path) -> Result<()> {
    for (file, old, new) in EDITS {
        let path = source.join(file);
        let text = fs::read_to_string(&path)?;
        ensure!(text.contains(old), "Hermit's {file} does not contain `{old}`");
        fs::write(path, text.replace(old, new))?;
    }
    Ok(())
}
