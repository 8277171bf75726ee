//! The Pacer shaper as a unikernel that owns its NIC.
//!
//! ```text
//!   vCPU 0: control                        vCPU 1: the first transmitter
//!   COM2 ── requests ──────── queues ────► engine ◄──► one ivshmem region per guest
//!   COM1 ◄─ log, key agreement ◄────────── barrier ──► the NIC's queue 0
//!                                             │ fork, join
//!                                          vCPUs 2 and up: further transmitters
//!                                          barrier ──► queues 1 and up
//! ```
//!
//! Transmitters run with interrupts off. The queues to and from the control core have no locks, and neither side wakes
//! the other. All memory is mapped before the first transmitter starts and stays mapped, so none needs a TLB shootdown.
//! The one lock that they share with the control core is the allocator's, which Hermit holds briefly and with interrupts
//! off: it cannot deadlock, and a wait long enough to cost a deadline goes in the ledger.

mod channel;
mod clock;
mod control;
mod cores;
mod machine;
mod nic_monitor;
mod outbox;
mod queues;
mod tenants;
mod transmitter;

use std::num::NonZeroU16;
use std::{env, panic};

use pacer_admin::{MAX_REGIONS, Ready, Reply, UNASKED};
use pacer_engine::MAX_CORES;
use pacer_nic::{Mac, Nic};
use pacer_timing::CycleClock;

use crate::channel::Channel;
use crate::cores::Cores;
use crate::machine::{Bus, Uart, entropy, hermit, ivshmem};
use crate::queues::Queues;
use crate::transmitter::Hardware;

/// Serves until the VM is ended, or says why it cannot and exits.
pub fn run() -> ! {
    panic::set_hook(Box::new(|panic| {
        println!("error: {}", panic.to_string().replace('\n', " "));
        hermit::exit();
    }));
    let uart = Uart::com2()
        .unwrap_or_else(|| refuse("there is no control channel: give the VM a second serial port"));
    let transmitters = transmitters().unwrap_or_else(|reason| refuse(&reason));
    let (hardware, ready) = discover(transmitters).unwrap_or_else(|reason| refuse(&reason));

    let queues: &Queues = Box::leak(Box::new(Queues::new()));
    Cores::spawn(transmitters.get().into(), hardware.clock, |cores| {
        transmitter::run(hardware, cores, queues)
    });
    println!("booted: {} vCPUs, {}, {} regions", ready.cpus, ready.nic, ready.regions.len());
    control::run(Channel::new(uart), queues, &ready)
}

/// Every vCPU but the first transmits, or else the only one.
fn transmitters() -> Result<NonZeroU16, String> {
    let (cpus, most) = (hermit::cores(), MAX_CORES + 1);
    let count = u16::try_from(cpus - 1).ok().filter(|_| cpus <= most);
    let count = count.ok_or_else(|| format!("the VM has {cpus} vCPUs: give it at most {most}"))?;
    Ok(NonZeroU16::new(count).unwrap_or(NonZeroU16::MIN))
}

fn discover(transmitters: NonZeroU16) -> Result<(Hardware, Ready), String> {
    entropy::check()?;
    let clock = CycleClock::new(hermit::counter_hertz())
        .ok_or("the cycle counter's frequency is unknown: put `-freq MHZ` on the kernel's command line")?;
    let nic = pacer_nic::probe_with_queues::<Bus>(fallback_mac()?, transmitters)
        .map_err(|error| error.to_string())?;
    let regions = ivshmem::regions(MAX_REGIONS)?;

    let cpus = hermit::cores();
    let weaknesses = [
        (
            cpus == 1,
            "with one vCPU, key agreement and control share the transmitter's core and can make it miss \
             deadlines: give the VM two",
        ),
        (
            !CycleClock::is_invariant(),
            "the processor does not promise a constant cycle counter, so epochs may drift: under KVM, add \
             `+invtsc` to the CPU model",
        ),
    ];
    let ready = Ready {
        version: env!("CARGO_PKG_VERSION").into(),
        cpus,
        nic: nic.name().into(),
        mac: nic.mac(),
        regions: regions.iter().map(|&region| size_of_val(region) as u64).collect(),
        warnings: weaknesses.into_iter().filter(|(holds, _)| *holds).map(|(_, text)| text.into()).collect(),
    };
    Ok((Hardware { nic, regions, clock, shared_core: cpus == 1 }, ready))
}

/// The address for a NIC whose host gives it none: the supervisor's choice, or else a random one.
fn fallback_mac() -> Result<Mac, String> {
    let Ok(text) = env::var("PACER_MAC") else {
        let mut random = [0; 6];
        entropy::fill(&mut random);
        return Ok(random);
    };
    let bytes: Option<Vec<_>> = text.split(':').map(|digits| u8::from_str_radix(digits, 16).ok()).collect();
    (bytes.and_then(|bytes| bytes.try_into().ok())).ok_or_else(|| {
        format!("PACER_MAC on the kernel's command line is {text:?}, and not like 02:00:00:00:00:01")
    })
}

/// Tells the supervisor too why the shaper will not start.
fn refuse(reason: &str) -> ! {
    println!("error: {reason}");
    if let Some(uart) = Uart::com2() {
        let mut channel = Channel::new(uart);
        channel.send(UNASKED, &Reply::Fatal(reason.into()));
        channel.drain();
    }
    hermit::exit()
}
