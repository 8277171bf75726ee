//! The guest's failures, notices and counters as the kernel driver reports them: as the structs of [`uapi`], or as
//! their words.

use pacer_abi::uapi::{self, Plain};
use pacer_abi::word::{concat, join, split};
use pacer_abi::{Baseline, Denial, DialError, Ending, Fault, Ledger, Rejection, Traffic, Trouble};

use crate::{Counters, DialId, DialIndex, Error, Notice, Overrun, Reason, TunnelInfo};

/// Its code and its detail.
fn encode_trouble(trouble: Trouble) -> (u64, u64) {
    match trouble {
        Trouble::NoShaper => (uapi::DETACHED_NO_SHAPER, 0),
        Trouble::Version { oldest, newest } => (uapi::DETACHED_VERSION, join(newest, oldest)),
        Trouble::Restarted => (uapi::DETACHED_RESTARTED, 0),
        Trouble::Corrupt => (uapi::DETACHED_CORRUPT, 0),
        Trouble::NoMemory => (uapi::DETACHED_NO_MEMORY, 0),
        Trouble::CutOff(fault) => (uapi::DETACHED_CUT_OFF, fault as u64),
    }
}

fn decode_trouble(code: u64, detail: u64) -> Option<Trouble> {
    let (newest, oldest) = split(detail);
    Some(match code {
        uapi::DETACHED_NO_SHAPER => Trouble::NoShaper,
        uapi::DETACHED_VERSION => Trouble::Version { oldest, newest },
        uapi::DETACHED_RESTARTED => Trouble::Restarted,
        uapi::DETACHED_CORRUPT => Trouble::Corrupt,
        uapi::DETACHED_NO_MEMORY => Trouble::NoMemory,
        uapi::DETACHED_CUT_OFF => Trouble::CutOff(Fault::from_code(detail)?),
        _ => return None,
    })
}

/// The failure of a flow or an outward tunnel. It is all 0 if there is none.
pub fn failure_to_uapi(failure: Option<Error>) -> uapi::Failure {
    let (kind, (code, detail)) = match failure {
        Some(Error::Reset(reason)) => (uapi::FAILURE_RESET, (reason as u64, 0)),
        Some(Error::TunnelEnded(ending)) => (uapi::FAILURE_TUNNEL_ENDED, (ending as u64, 0)),
        Some(Error::Detached(trouble)) => (uapi::FAILURE_DETACHED, encode_trouble(trouble)),
        Some(Error::Unreachable(error)) => (uapi::FAILURE_UNREACHABLE, (error as u64, 0)),
        _ => return uapi::Failure::ZERO,
    };
    uapi::Failure { kind, code, detail }
}

/// The failure of an outward tunnel, with the reason why its credential was refused.
pub fn dial_failure_to_uapi(error: Option<DialError>, denial: Option<Denial>) -> uapi::Failure {
    uapi::Failure {
        detail: denial.map_or(0, |denial| denial as u64),
        ..failure_to_uapi(error.map(Error::Unreachable))
    }
}

/// The inverse of [`failure_to_uapi`].
pub fn failure_from_uapi(uapi::Failure { kind, code, detail }: uapi::Failure) -> Option<Error> {
    Some(match kind {
        uapi::FAILURE_RESET => Error::Reset(Reason::from_code(code)?),
        uapi::FAILURE_TUNNEL_ENDED => Error::TunnelEnded(Ending::from_code(code)?),
        uapi::FAILURE_DETACHED => Error::Detached(decode_trouble(code, detail)?),
        uapi::FAILURE_UNREACHABLE => Error::Unreachable(DialError::from_code(code)?),
        _ => return None,
    })
}

/// A notice, with 0 in the fields that its kind does not use.
pub fn notice_to_uapi(notice: &Notice) -> uapi::Notice {
    let mut out = uapi::Notice::ZERO;
    out.kind = match *notice {
        Notice::Attached => uapi::NOTICE_ATTACHED,
        Notice::Detached(trouble) => {
            (out.code, out.first) = encode_trouble(trouble);
            uapi::NOTICE_DETACHED
        }
        Notice::TunnelUp(info) => {
            out.tunnel = info.into();
            uapi::NOTICE_TUNNEL_UP
        }
        Notice::TunnelDown { peer, reason } => {
            out.code = reason as u64;
            out.tunnel = TunnelInfo { peer, class: Default::default(), payload: 0, key: 0 }.into();
            uapi::NOTICE_TUNNEL_DOWN
        }
        Notice::DialFailed { dial, reason } => {
            (out.code, out.first) = (reason as u64, join(dial.serial, dial.index.0));
            uapi::NOTICE_DIAL_FAILED
        }
        Notice::Overrun { class, kind: Overrun::TooLarge { at_least, capacity } } => {
            (out.class_name, out.first, out.second) = (class.into(), at_least, capacity);
            uapi::NOTICE_TOO_LARGE
        }
        Notice::Overrun { class, kind: Overrun::Late { by } } => {
            (out.class_name, out.first) = (class.into(), by);
            uapi::NOTICE_LATE
        }
        Notice::LateIndicator { class } => {
            out.class_name = class.into();
            uapi::NOTICE_LATE_INDICATOR
        }
        Notice::Rejected(rejection) => {
            out.code = rejection as u64;
            uapi::NOTICE_REJECTED
        }
    };
    out
}

/// The inverse of [`notice_to_uapi`].
pub fn notice_from_uapi(notice: &uapi::Notice) -> Option<Notice> {
    let uapi::Notice { kind, code, first, second, class_name, tunnel } = *notice;
    let (class, tunnel) = (class_name.check(), tunnel.check());
    let (serial, index) = split(first);
    Some(match kind {
        uapi::NOTICE_ATTACHED => Notice::Attached,
        uapi::NOTICE_DETACHED => Notice::Detached(decode_trouble(code, first)?),
        uapi::NOTICE_TUNNEL_UP => Notice::TunnelUp(tunnel?),
        uapi::NOTICE_TUNNEL_DOWN => {
            Notice::TunnelDown { peer: tunnel?.peer, reason: Ending::from_code(code)? }
        }
        uapi::NOTICE_DIAL_FAILED => Notice::DialFailed {
            dial: DialId { index: DialIndex(index), serial },
            reason: DialError::from_code(code)?,
        },
        uapi::NOTICE_TOO_LARGE => {
            Notice::Overrun { class: class?, kind: Overrun::TooLarge { at_least: first, capacity: second } }
        }
        uapi::NOTICE_LATE => Notice::Overrun { class: class?, kind: Overrun::Late { by: first } },
        uapi::NOTICE_LATE_INDICATOR => Notice::LateIndicator { class: class? },
        uapi::NOTICE_REJECTED => Notice::Rejected(Rejection::from_code(code)?),
        _ => return None,
    })
}

/// All the counters of a guest.
pub fn counters_to_uapi(
    traffic: Traffic,
    counters: Counters,
    ledger: &Ledger,
    baseline: Baseline,
) -> uapi::Counters {
    let mut words = encode_counters(traffic, counters, ledger);
    encode_baseline(&mut words, baseline);
    Plain::from_words(words)
}

/// The inverse of [`counters_to_uapi`].
pub fn counters_from_uapi(counters: &uapi::Counters) -> (Traffic, Counters, Ledger, Baseline) {
    let words = counters.to_words();
    let (traffic, counters, ledger) = decode_counters(words);
    (traffic, counters, ledger, decode_baseline(words))
}

/// [`failure_to_uapi`], as words.
pub fn encode_failure(failure: Option<Error>) -> [u64; 3] {
    failure_to_uapi(failure).to_words()
}

/// The inverse of [`encode_failure`].
pub fn decode_failure(words: [u64; 3]) -> Option<Error> {
    failure_from_uapi(Plain::from_words(words))
}

/// [`notice_to_uapi`], as words.
pub fn encode_notice(notice: &Notice) -> [u64; 29] {
    notice_to_uapi(notice).to_words()
}

/// The inverse of [`encode_notice`].
pub fn decode_notice(words: [u64; 29]) -> Option<Notice> {
    notice_from_uapi(&Plain::from_words(words))
}

fn fields(counters: &mut Counters) -> [&mut u64; 10] {
    [
        &mut counters.flows,
        &mut counters.open_flows,
        &mut counters.bytes_written,
        &mut counters.bytes_read,
        &mut counters.payload_cells,
        &mut counters.retransmissions,
        &mut counters.repairs,
        &mut counters.overruns,
        &mut counters.failures,
        &mut counters.memory,
    ]
}

/// The shaper's counters in 8 words, the guest's in 16 and the ledger in 32.
pub fn encode_counters(traffic: Traffic, mut counters: Counters, ledger: &Ledger) -> [u64; 56] {
    let counters: [u64; 16] = concat(fields(&mut counters).map(|field| *field));
    concat(traffic.encode().into_iter().chain(counters).chain(ledger.encode()))
}

/// The inverse of [`encode_counters`].
pub fn decode_counters(words: [u64; 56]) -> (Traffic, Counters, Ledger) {
    let from = |start| words.into_iter().skip(start);
    let mut counters = Counters::default();
    fields(&mut counters).into_iter().zip(from(8)).for_each(|(field, word)| *field = word);
    (Traffic::decode(concat(words)), counters, Ledger::decode(concat(from(24))))
}

/// Where the [`Baseline`] follows the guest's counters.
const BASELINE: usize = 18;

/// Adds the baseline to the words of [`encode_counters`].
pub fn encode_baseline(words: &mut [u64; 56], baseline: Baseline) {
    words.iter_mut().skip(BASELINE).zip(baseline.encode()).for_each(|(word, value)| *word = value);
}

/// The inverse of [`encode_baseline`].
pub fn decode_baseline(words: [u64; 56]) -> Baseline {
    Baseline::decode(concat(words.into_iter().skip(BASELINE)))
}
