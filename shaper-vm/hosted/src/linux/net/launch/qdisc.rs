//! Which queueing discipline the shaper's packets meet, on every transmit queue that they can take.
//!
//! The kernel picks a queue by a packet's hash or by its sender's processor, so no few probes could try them all.

use std::fmt::{self, Display};
use std::ops::Range;
use std::time::Duration;

use pacer_abi::{MICROS, Nanos};
use pacer_netlink::{Attributes, dump, u16_at, u32_at};

/// The size of a `tcmsg`.
const TCMSG: usize = 20;

/// One queueing discipline.
#[derive(Debug)]
pub(super) struct Qdisc {
    /// Its interface's index.
    pub(super) interface: u32,
    handle: u32,
    parent: u32,
    kind: String,
    /// In a format of the kind's own.
    options: Vec<u8>,
}

impl Qdisc {
    /// Those of every interface.
    pub(super) fn all() -> std::io::Result<Vec<Self>> {
        let mut all = Vec::new();
        dump::<TCMSG>(libc::RTM_GETQDISC, |message, attributes| {
            let [interface, handle, parent] = [4, 8, 12].map(|at| u32_at(message, at).unwrap_or(0));
            let [kind, options] =
                [libc::TCA_KIND, libc::TCA_OPTIONS].map(|it| attributes.get(it).unwrap_or_default());
            let kind = String::from_utf8_lossy(kind).trim_end_matches('\0').into();
            all.push(Self { interface, handle, parent, kind, options: options.to_vec() });
        })?;
        Ok(all)
    }
}

/// The `SO_PRIORITY` by which `mqprio` or `prio` can tell the shaper's packets from the rest. No type of service maps
/// to it, and it needs no privilege.
pub(super) const PRIORITY: u8 = 3;

/// The priorities of ordinary traffic and ARP, and of neighbour discovery. `etf` would drop all of it.
const OTHER_PRIORITIES: [u8; 2] = [0, 7];

// From the kernel's `pkt_sched.h`.
const TC_H_ROOT: u32 = u32::MAX;
const TC_H_MAJ_MASK: u32 = 0xffff_0000;
const TCA_ETF_PARMS: u16 = 1;
const TC_ETF_DEADLINE_MODE_ON: u32 = 1;
const TC_ETF_OFFLOAD_ON: u32 = 2;
const TCA_FQ_OFFLOAD_HORIZON: u16 = 18;

/// The queueing disciplines that honour launch times.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// Its times are on `CLOCK_TAI`. It drops a packet whose time has passed, and says so.
    Etf,
    /// Its times are on `CLOCK_MONOTONIC`. It sends a packet whose time has passed.
    Fq,
}

/// How a queue honours launch times.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Discipline {
    pub(super) kind: Kind,
    /// How long before its launch time a packet is due at the driver.
    pub(super) delta: Nanos,
    /// Whether the NIC waits for the launch time. Otherwise the packet leaves when it is due, on the kernel's timer.
    pub(super) offload: bool,
}

impl Display for Discipline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (delta, offload) =
            (Duration::from_nanos(self.delta), if self.offload { "with" } else { "without" });
        match self.kind {
            Kind::Etf => write!(f, "etf (delta {delta:?}, {offload} offload)"),
            Kind::Fq if self.offload => write!(f, "fq (offload_horizon {delta:?})"),
            Kind::Fq => write!(f, "fq (without offload)"),
        }
    }
}

/// Why an interface will not do.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Unfit {
    /// A queue has this other discipline, or else one that the kernel does not list.
    Ignores(Option<String>),
    /// `etf` would send each packet at once.
    DeadlineMode,
    /// `etf` gets other traffic too.
    DropsOthers,
    /// Two queues differ.
    Mixed(Discipline, Discipline),
}

/// The one discipline that the shaper's packets meet, given those of one interface.
pub(super) fn discipline(qdiscs: &[&Qdisc]) -> Result<Discipline, Unfit> {
    let mut disciplines = queues(qdiscs, TC_H_ROOT, PRIORITY).into_iter().map(read);
    let first = disciplines.next().unwrap_or(Err(Unfit::Ignores(None)))?;
    disciplines.try_for_each(|other| match other? {
        other if other == first => Ok(()),
        other => Err(Unfit::Mixed(first, other)),
    })?;
    let mut others = OTHER_PRIORITIES.into_iter().flat_map(|priority| queues(qdiscs, TC_H_ROOT, priority));
    if others.any(|qdisc| qdisc.is_some_and(|qdisc| qdisc.kind == "etf")) {
        return Err(Unfit::DropsOthers);
    }
    Ok(first)
}

/// Where packets of this priority can end up from the class `parent`. The kernel does not list some default queues.
fn queues<'a>(qdiscs: &[&'a Qdisc], parent: u32, priority: u8) -> Vec<Option<&'a Qdisc>> {
    let Some(&qdisc) = qdiscs.iter().find(|qdisc| qdisc.parent == parent) else { return vec![None] };
    // A class is named by its discipline's handle, and a number from 1.
    let named = |indices: Range<u32>| indices.map(|index| qdisc.handle | (index + 1)).collect();
    let is_own = |&class: &u32| class != TC_H_ROOT && class & TC_H_MAJ_MASK == qdisc.handle;
    let classes: Option<Vec<u32>> = match qdisc.kind.as_str() {
        "mq" => Some(qdiscs.iter().map(|child| child.parent).filter(is_own).collect()),
        "mqprio" => mqprio_queues(&qdisc.options, priority).map(named),
        "prio" => prio_band(&qdisc.options, priority).map(|band| named(band..band + 1)),
        _ => None,
    };
    match classes {
        Some(classes) => classes.into_iter().flat_map(|class| queues(qdiscs, class, priority)).collect(),
        None => vec![Some(qdisc)],
    }
}

/// Reads a `tc_mqprio_qopt`: a count, a traffic class for each priority, a flag, and each class's count and offset.
fn mqprio_queues(options: &[u8], priority: u8) -> Option<Range<u32>> {
    let class = usize::from(*options.get(1 + usize::from(priority))?);
    let [count, offset] = [18, 50].map(|array| u16_at(options, array + 2 * class).map(u32::from));
    Some(offset?..offset? + count?)
}

/// Reads a `tc_prio_qopt`: a count, and a band for each priority.
fn prio_band(options: &[u8], priority: u8) -> Option<u32> {
    options.get(4 + usize::from(priority)).copied().map(u32::from)
}

fn read(qdisc: Option<&Qdisc>) -> Result<Discipline, Unfit> {
    let Qdisc { kind, options, .. } = qdisc.ok_or(Unfit::Ignores(None))?;
    let word = |name, offset| u32_at(Attributes(options).get(name)?, offset);
    // A `tc_etf_qopt` is `delta`, the clock and flags.
    match (kind.as_str(), word(TCA_ETF_PARMS, 0).zip(word(TCA_ETF_PARMS, 8))) {
        ("etf", Some((_, flags))) if flags & TC_ETF_DEADLINE_MODE_ON != 0 => Err(Unfit::DeadlineMode),
        ("etf", Some((delta, flags))) => {
            Ok(Discipline { kind: Kind::Etf, delta: delta.into(), offload: flags & TC_ETF_OFFLOAD_ON != 0 })
        }
        ("fq", _) => {
            let delta = word(TCA_FQ_OFFLOAD_HORIZON, 0).map_or(0, Nanos::from) * MICROS;
            Ok(Discipline { kind: Kind::Fq, delta, offload: delta > 0 })
        }
        _ => Err(Unfit::Ignores(Some(kind.clone()))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HANDLE: u32 = 0x100_0000;

    fn qdisc(kind: &str, parent: u32, options: Vec<u8>) -> Qdisc {
        let handle = if parent == TC_H_ROOT { HANDLE } else { 0 };
        Qdisc { interface: 1, handle, parent, kind: kind.into(), options }
    }

    fn nested(name: u16, words: &[u32]) -> Vec<u8> {
        let header = [u16::try_from(4 + 4 * words.len()).unwrap(), name].map(u16::to_ne_bytes);
        header.concat().into_iter().chain(words.iter().flat_map(|word| word.to_ne_bytes())).collect()
    }

    fn etf(class: u32, delta: u32, flags: u32) -> Qdisc {
        qdisc("etf", HANDLE | class, nested(TCA_ETF_PARMS, &[delta, 11, flags]))
    }

    fn plain(kind: &str, class: u32) -> Qdisc {
        qdisc(kind, HANDLE | class, Vec::new())
    }

    /// Queues 0 and 1 for `priorities`, and queue 2 for the rest.
    fn mqprio(priorities: &[u8]) -> Qdisc {
        let map = (0..16).map(|priority| u8::from(!priorities.contains(&priority)));
        let array = |first: [u16; 2]| first.into_iter().chain([0; 14]).flat_map(u16::to_ne_bytes);
        let options = [2].into_iter().chain(map).chain([0]).chain(array([2, 1])).chain(array([0, 2]));
        qdisc("mqprio", TC_H_ROOT, options.collect())
    }

    fn judge(qdiscs: &[Qdisc]) -> Result<Discipline, Unfit> {
        discipline(&qdiscs.iter().collect::<Vec<_>>())
    }

    #[test]
    fn every_queue_that_the_packets_can_take_must_honour_launch_times_alike() {
        let with = |second| judge(&[mqprio(&[PRIORITY]), etf(1, 300, 2), second, plain("fq_codel", 3)]);
        let good = Discipline { kind: Kind::Etf, delta: 300, offload: true };
        assert_eq!(with(etf(2, 300, 2)), Ok(good));
        assert_eq!(with(etf(2, 300, 0)), Err(Unfit::Mixed(good, Discipline { offload: false, ..good })));
        assert_eq!(with(etf(2, 300, 3)), Err(Unfit::DeadlineMode));
        assert_eq!(with(plain("pfifo_fast", 2)), Err(Unfit::Ignores(Some("pfifo_fast".into()))));
        assert_eq!(with(plain("fq", 9)), Err(Unfit::Ignores(None)));

        let mq = |last| judge(&[qdisc("mq", TC_H_ROOT, Vec::new()), plain("fq", 1), plain(last, 2)]);
        assert_eq!(mq("fq"), Ok(Discipline { kind: Kind::Fq, delta: 0, offload: false }));
        assert_eq!(mq("fq_codel"), Err(Unfit::Ignores(Some("fq_codel".into()))));
    }

    #[test]
    fn etf_is_refused_where_it_would_drop_other_traffic() {
        assert_eq!(judge(&[Qdisc { parent: TC_H_ROOT, ..etf(0, 300, 0) }]), Err(Unfit::DropsOthers));
        for other in OTHER_PRIORITIES {
            let shared = [mqprio(&[PRIORITY, other]), etf(1, 300, 0), etf(2, 300, 0)];
            assert_eq!(judge(&shared), Err(Unfit::DropsOthers));
        }
    }

    #[test]
    fn the_horizon_of_an_offloaded_fq_is_its_delta() {
        let options = [nested(1, &[10_000]), nested(TCA_FQ_OFFLOAD_HORIZON, &[20])].concat();
        let expected = Discipline { kind: Kind::Fq, delta: 20 * MICROS, offload: true };
        assert_eq!(judge(&[qdisc("fq", TC_H_ROOT, options)]), Ok(expected));
    }
}
