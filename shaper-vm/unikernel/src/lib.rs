//! The Pacer shaper as a unikernel that owns its NIC.
//!
//! ```text
//!   core 0: control                        core 1: transmitter, interrupts off
//!   COM2 ── requests ──────── queues ────► engine ◄──► one ivshmem region per guest
//!   COM1 ◄─ log, key agreement ◄────────── barrier ──► NIC
//! ```
//!
//! The queues between the cores have no locks, and neither core wakes the other. All memory is mapped before
//! the transmitter starts and stays mapped, so it needs no TLB shootdown. The one lock that they share is the
//! allocator's, which Hermit holds briefly and with interrupts off: it cannot deadlock, and a wait long enough
//! to cost a deadline goes in the ledger.

mod channel;
mod clock;
mod control;
mod machine;
mod nic_monitor;
mod queues;
mod tenants;
mod transmitter;

use std::{env, panic};

use pacer_admin::{MAX_REGIONS, Ready, Reply, UNASKED};
use pacer_nic::{Mac, Nic};
use pacer_timing::CycleClock;

use crate::channel::Channel;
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
    let (hardware, ready) = discover().unwrap_or_else(|reason| refuse(&reason));

    let queues: &Queues = Box::leak(Box::new(Queues::new()));
    hermit::spawn_urgent(ready.cpus.min(2) - 1, move || {
        ivshmem::allow_write_back();
        transmitter::run(hardware, queues)
    });
    println!("booted: {} vCPUs, {}, {} regions", ready.cpus, ready.nic, ready.regions.len());
    control::run(Channel::new(uart), queues, &ready)
}

fn discover() -> Result<(Hardware, Ready), String> {
    entropy::check()?;
    let clock = CycleClock::new(hermit::counter_hertz())
        .ok_or("the cycle counter's frequency is unknown: put `-freq MHZ` on the kernel's command line")?;
    let nic = pacer_nic::probe::<Bus>(fallback_mac()?).map_err(|error| error.to_string())?;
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
