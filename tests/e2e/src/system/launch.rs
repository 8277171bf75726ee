//! A hosted shaper with `launch_time`, in a guest whose kernel has `etf` and `fq`.
//!
//! ```text
//! httpd ─ pacer serve ─ queue ─ near ~~~ veth ~~~ far ─ pacer connect ─ wget
//!                                 ^ tcpdump       └── a network namespace ──┘
//! ```

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use pacer_build::linux::kernel::Kernel;
use pacer_build::linux::qemu::Qemu;
use pacer_build::linux::stock::StockKernel;
use pacer_build::tools::{IP, TC, TCPDUMP};
use pacer_rig::initramfs::Initramfs;
use pacer_rig::machine::{Machine, MachineSpec};
use pacer_rig::pacer::Pacer;
use pacer_rig::runner::{BUILD_TIME_LIMIT, Group, Test};
use pacer_rig::scratch::Scratch;
use pacer_rig::system::System;
use serde_json::Value;

/// In microseconds. The hold is a quarter of an epoch more than a whole number of them.
const EPOCH: u64 = 100_000;
const HOLD_PHASE: u64 = EPOCH / 4;
/// For the least delayed of many packets.
const TOLERANCE: u64 = EPOCH / 10;
/// A stall can delay every packet of one round.
const ROUNDS: usize = 10;

const SHAPER: &str = "spin = false, realtime = false, tunnels = 4, lanes = 4, depth = 64, cells = 256";
const SERVE: &str = "serve --listen 192.0.2.1:7443 --to 127.0.0.1:82 --key key --classes classes.toml";
const FAR: &str = "nsenter -n/run/netns/far";

/// Priority 3 goes to the first class, and the rest to the second.
const MAP: &str = "1 1 1 0 1 1 1 1 1 1 1 1 1 1 1 1";
/// No stall of an emulator should outlast this `delta`.
const ETF: &str = "etf clockid CLOCK_TAI delta 2000000000";

const LEFT_EARLY: &str = "launch times are no longer honoured";

/// The console's driver, and the rest after those that they need.
const STOCK_MODULES: &str = "virtio virtio_ring virtio_pci_legacy_dev virtio_pci_modern_dev virtio_pci virtio_console \
                             veth sch_etf sch_fq sch_prio sch_mqprio";

/// What the guest needs in its `/usr/bin`, besides `pacer`.
pub(super) fn programs() -> Result<Vec<PathBuf>> {
    [IP, TC, TCPDUMP].iter().map(|tool| tool.path()).collect()
}

/// The check for the system suite's guest.
pub(super) fn check(system: &mut System<'_>) -> Result<()> {
    system.kill_server()?;
    Bench::with(&mut system.guest, |bench| {
        bench.tc(&format!("add dev near root handle 1: prio bands 2 priomap {MAP}"))?;
        bench.held_until_due("parent 1:1", ETF)
    })
}

/// The other disciplines and faults, on the test kernel and on Debian's.
pub(super) fn slow_group() -> Group {
    Group::serial([("the test kernel", false), ("Debian's kernel", true)].map(|(kernel, is_stock)| {
        let name = format!("launch time: mqprio, fq, drops and a clock step, on {kernel}");
        let test = move |pacer: &Pacer| {
            Scratch::with(|scratch| {
                let mut guest = boot(pacer, scratch, is_stock)?;
                Bench::with(&mut guest, refusals)?;
                Bench::with(&mut guest, faults)?;
                Bench::with(&mut guest, |bench| bench.held_until_due("root", "fq"))
            })
        };
        Test::with_pacer(name, test).time_limit(BUILD_TIME_LIMIT)
    }))
}

fn boot(pacer: &Pacer, scratch: &Scratch, is_stock: bool) -> Result<Machine> {
    let mut root = Initramfs::new()?;
    root.program("/usr/bin/pacer", pacer.path())?;
    for program in programs()? {
        root.program(PathBuf::from("/usr/bin").join(program.file_name().context("a file")?), &program)?;
    }
    let image = if is_stock {
        let kernel = StockKernel::unpack()?;
        root.early_modules(&kernel.modules(&STOCK_MODULES.split(' ').collect::<Vec<_>>())?)?;
        kernel.image()
    } else {
        Kernel::build()?.image()
    };
    let spec = MachineSpec { cpus: 2, memory_mib: 512, kernel_args: "", qemu_args: Vec::new(), root };
    Machine::boot_image(scratch, &Qemu::unpack()?, &image, &spec)
}

fn refusals(bench: &mut Bench<'_>) -> Result<()> {
    bench.tc(&format!("add dev near root {ETF}"))?;
    bench.doctor("root", "FAIL.*gets ARP or other traffic too")?;
    bench.tc("del dev near root")?;
    bench.two_queues_of_four()?;
    bench.doctor("root", r"warn.*etf (delta 2s, without offload) on near held a probe")?;
    bench.doctor("nobody", "fix: give it CAP_NET_ADMIN")?;
    for (second, finding) in [
        ("pfifo", "FAIL.*near queues with pfifo, which ignores launch times"),
        (&format!("{ETF} deadline_mode"), "FAIL.*sends each packet at once"),
        ("fq", "FAIL.*and another has fq"),
    ] {
        bench.replace("parent 1:2", second)?;
        bench.doctor("root", finding)?;
    }
    bench.replace_both("etf clockid CLOCK_TAI delta 0")?;
    bench.doctor("root", "FAIL.*dropped the probes")
}

fn faults(bench: &mut Bench<'_>) -> Result<()> {
    bench.two_queues_of_four()?;
    bench.start(", cores = \"0,1\"")?;
    bench.run("date -s @$(($(date +%s) + 3600))")?;
    bench.logs("the clock was set")?;
    bench.fetch()?;

    bench.replace_both("etf clockid CLOCK_TAI delta 0")?;
    bench.logs("etf drops packets whose launch time has passed")?;
    let before = bench.status()?;
    bench.run("sleep 2")?;
    let after = bench.status()?;
    for counter in ["/shaper/send_errors", "/shaper/missed", "/baseline/host_misses"] {
        let [before, after] = [&before, &after].map(|status| status.pointer(counter).and_then(Value::as_u64));
        ensure!(after.zip(before).is_some_and(|(after, before)| after > before), "{counter} is {after:?}");
    }
    bench.replace_both(ETF)?;
    bench.fetch()?;
    bench.never_logged(LEFT_EARLY)
}

/// The link, and the processes at its ends.
struct Bench<'a> {
    guest: &'a mut Machine,
}

impl Bench<'_> {
    /// Leaves the guest as it found it.
    fn with(guest: &mut Machine, test: impl FnOnce(&mut Bench<'_>) -> Result<()>) -> Result<()> {
        guest.run("mkdir -p /launch/www /run")?;
        let mut bench = Bench { guest };
        bench.run(&format!(
            "/usr/bin/ip netns add far; \
             /usr/bin/ip link add near numtxqueues 4 type veth peer name far netns far; \
             ifconfig near 192.0.2.1; {FAR} sh -ec 'ifconfig lo up; ifconfig far 192.0.2.2'; \
             head -c 3000 /dev/urandom >www/page; httpd -f -p 127.0.0.1:82 -h www >/dev/null 2>&1 & echo $! >pids; \
             pacer keygen --out key; chown nobody key; touch serve.log"
        ))?;
        bench.configure("")?;
        let outcome = test(&mut bench).with_context(|| bench.run("cat serve.log").unwrap_or_default());
        let cleaned = bench.run(
            "kill -9 $(cat pids); while pidof pacer-shaper; do sleep 0.1; done; \
             /usr/bin/ip link del near; /usr/bin/ip netns del far; rm -r /launch",
        );
        outcome.and(cleaned.map(drop))
    }

    fn run(&mut self, line: &str) -> Result<String> {
        self.guest.run(&format!("cd /launch; {line}"))
    }

    fn configure(&mut self, more: &str) -> Result<()> {
        let timing = format!(r#"epoch = "{EPOCH}us", margin = "20ms""#);
        let server = format!("shaper = {{ {SHAPER}, {timing}, launch_time = true{more} }}");
        let class = r#"class.default = { steady = true, spacing = "50ms" }"#;
        let client = format!("shaper = {{ {SHAPER}, epoch = \"10ms\" }}");
        self.run(&format!("printf '%s\\n' '{server}' '{class}' >classes.toml; echo '{client}' >client.toml"))
            .map(drop)
    }

    fn tc(&mut self, arguments: &str) -> Result<()> {
        self.run(&format!("/usr/bin/tc qdisc {arguments}")).map(drop)
    }

    /// `etf` cannot be changed in place.
    fn replace(&mut self, place: &str, discipline: &str) -> Result<()> {
        self.tc(&format!("replace dev near {place} pfifo limit 0"))?;
        self.tc(&format!("replace dev near {place} {discipline}"))
    }

    fn two_queues_of_four(&mut self) -> Result<()> {
        self.tc(&format!("add dev near root handle 1: mqprio num_tc 2 map {MAP} queues 2@0 2@2 hw 0"))?;
        self.replace_both(ETF)
    }

    fn replace_both(&mut self, discipline: &str) -> Result<()> {
        ["parent 1:1", "parent 1:2"].into_iter().try_for_each(|place| self.replace(place, discipline))
    }

    fn doctor(&mut self, user: &str, pattern: &str) -> Result<()> {
        self.run(&format!(
            "su {user} -c '/usr/bin/pacer doctor {SERVE}' | tee report; grep '{pattern}' report"
        ))
        .map(drop)
    }

    /// Starts both ends, and fetches the page through them.
    fn start(&mut self, more_settings: &str) -> Result<()> {
        self.configure(more_settings)?;
        let connect = "connect 192.0.2.1:7443 --listen 127.0.0.1:9000 --key key --config client.toml";
        for (command, log) in [
            (format!("pacer {SERVE} --status status"), "serve.log"),
            (format!("{FAR} pacer {connect} --status client-status"), "connect.log"),
        ] {
            self.run(&format!(
                "{command} >>{log} 2>&1 & echo $! >>pids; until grep -qs listening {log}; do kill -0 $!; sleep 0.3; done"
            ))?;
        }
        self.fetch()
    }

    fn fetch(&mut self) -> Result<()> {
        self.run(&format!("{FAR} wget -qO- http://127.0.0.1:9000/page | cmp - www/page")).map(drop)
    }

    fn status(&mut self) -> Result<Value> {
        let mut status: Value = serde_json::from_str(&self.run("pacer status --json --socket status")?)?;
        Ok(status["processes"][0].take())
    }

    fn logs(&mut self, words: &str) -> Result<()> {
        self.run(&format!("until grep -q '{words}' serve.log; do sleep 0.1; done")).map(drop)
    }

    fn never_logged(&mut self, words: &str) -> Result<()> {
        ensure!(!self.run("cat serve.log")?.contains(words), "the log says that {words}");
        Ok(())
    }

    /// When the server's next packets reach the driver, in microseconds.
    fn capture(&mut self) -> Result<Vec<u64>> {
        let lines = self.run("/usr/bin/tcpdump -i near -Z root -p -n -tt -c 6 -s 64 -B 64 --immediate-mode udp src port 7443 2>/dev/null")?;
        lines
            .lines()
            .map(|line| Ok(line.split(' ').next().unwrap_or_default().replace('.', "").parse()?))
            .collect()
    }

    /// Data gets through, and packets leave at the end of the hold. The control is the same shaper with a plain queue in
    /// place of `discipline`. Its packets leave at the hand-over, and it says so.
    fn held_until_due(&mut self, place: &str, discipline: &str) -> Result<()> {
        self.tc(&format!("add dev near {place} {discipline}"))?;
        self.start("")?;
        let (mut held, mut control) = (self.capture()?, Vec::new());
        self.never_logged(LEFT_EARLY)?;
        for _ in 0..ROUNDS {
            self.tc(&format!("replace dev near {place} pfifo"))?;
            control.extend(self.capture()?);
            let shift = (earliest_phase(&held) + EPOCH - earliest_phase(&control)) % EPOCH;
            if shift.abs_diff(HOLD_PHASE) <= TOLERANCE {
                println!(
                    "   with the queue, packets leave {shift} µs later in the epoch; the hold calls for {HOLD_PHASE}"
                );
                return self.logs(LEFT_EARLY);
            }
            self.tc(&format!("replace dev near {place} {discipline}"))?;
            held.extend(self.capture()?);
        }
        bail!("packets left at {held:?} µs with the queue, and at {control:?} without")
    }
}

/// The time in the epoch of the least delayed packet: the one that follows the longest part with none.
fn earliest_phase(times: &[u64]) -> u64 {
    let spread = |first: &u64| times.iter().map(|time| (time % EPOCH + EPOCH - first) % EPOCH).max();
    times.iter().map(|time| time % EPOCH).min_by_key(spread).unwrap_or(0)
}
