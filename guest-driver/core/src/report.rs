//! The guest's failures, notices and counters as words, which is how the kernel driver reports them.

use pacer_abi::word::{concat, join, split};
use pacer_abi::{Baseline, DialError, Ending, Fault, Ledger, Name, Rejection, Traffic, Trouble};

use crate::{Counters, DialId, DialIndex, Error, Notice, Overrun, Reason, TunnelInfo};

fn encode_trouble(trouble: Trouble) -> [u64; 2] {
    match trouble {
        Trouble::NoShaper => [1, 0],
        Trouble::Version { oldest, newest } => [2, join(newest, oldest)],
        Trouble::Restarted => [3, 0],
        Trouble::Corrupt => [4, 0],
        Trouble::NoMemory => [5, 0],
        Trouble::CutOff(fault) => [6, fault as u64],
    }
}

fn decode_trouble(code: u64, detail: u64) -> Option<Trouble> {
    let (newest, oldest) = split(detail);
    Some(match code {
        1 => Trouble::NoShaper,
        2 => Trouble::Version { oldest, newest },
        3 => Trouble::Restarted,
        4 => Trouble::Corrupt,
        5 => Trouble::NoMemory,
        6 => Trouble::CutOff(Fault::from_code(detail)?),
        _ => return None,
    })
}

/// A flow's failure as its kind, its code and a detail. All are 0 if it has not failed.
pub fn encode_failure(failure: Option<Error>) -> [u64; 3] {
    match failure {
        Some(Error::Reset(reason)) => [1, reason as u64, 0],
        Some(Error::TunnelEnded(ending)) => [2, ending as u64, 0],
        Some(Error::Detached(trouble)) => concat([3].into_iter().chain(encode_trouble(trouble))),
        Some(Error::Unreachable(error)) => [4, error as u64, 0],
        _ => [0; 3],
    }
}

/// The inverse of [`encode_failure`].
pub fn decode_failure([kind, code, detail]: [u64; 3]) -> Option<Error> {
    Some(match kind {
        1 => Error::Reset(Reason::from_code(code)?),
        2 => Error::TunnelEnded(Ending::from_code(code)?),
        3 => Error::Detached(decode_trouble(code, detail)?),
        4 => Error::Unreachable(DialError::from_code(code)?),
        _ => return None,
    })
}

/// A notice as its kind, its code, two numbers, a class's name and a tunnel. Unused fields are 0.
pub fn encode_notice(notice: &Notice) -> [u64; 29] {
    let (head, class, tunnel): ([u64; 4], _, _) = match *notice {
        Notice::Attached => ([1, 0, 0, 0], None, None),
        Notice::Detached(trouble) => (concat([2].into_iter().chain(encode_trouble(trouble))), None, None),
        Notice::TunnelUp(info) => ([3, 0, 0, 0], None, Some(info)),
        Notice::TunnelDown { peer, reason } => (
            [4, reason as u64, 0, 0],
            None,
            Some(TunnelInfo { peer, class: Default::default(), payload: 0, key: 0 }),
        ),
        Notice::DialFailed { dial, reason } => {
            ([5, reason as u64, join(dial.serial, dial.index.0), 0], None, None)
        }
        Notice::Overrun { class, kind: Overrun::TooLarge { at_least, capacity } } => {
            ([6, 0, at_least, capacity], Some(class), None)
        }
        Notice::Overrun { class, kind: Overrun::Late { by } } => ([7, 0, by, 0], Some(class), None),
        Notice::LateIndicator { class } => ([8, 0, 0, 0], Some(class), None),
        Notice::Rejected(rejection) => ([9, rejection as u64, 0, 0], None, None),
    };
    let tunnel = tunnel.iter().flat_map(TunnelInfo::encode);
    concat(head.into_iter().chain(class.map_or([0; 4], Name::encode)).chain(tunnel))
}

/// The inverse of [`encode_notice`].
pub fn decode_notice(words: [u64; 29]) -> Option<Notice> {
    let [kind, code, first, second, a, b, c, d, tunnel @ ..] = words;
    let (class, tunnel) = (Name::decode([a, b, c, d]), TunnelInfo::decode(tunnel));
    let (serial, index) = split(first);
    Some(match kind {
        1 => Notice::Attached,
        2 => Notice::Detached(decode_trouble(code, first)?),
        3 => Notice::TunnelUp(tunnel?),
        4 => Notice::TunnelDown { peer: tunnel?.peer, reason: Ending::from_code(code)? },
        5 => Notice::DialFailed {
            dial: DialId { index: DialIndex(index), serial },
            reason: DialError::from_code(code)?,
        },
        6 => Notice::Overrun { class: class?, kind: Overrun::TooLarge { at_least: first, capacity: second } },
        7 => Notice::Overrun { class: class?, kind: Overrun::Late { by: first } },
        8 => Notice::LateIndicator { class: class? },
        9 => Notice::Rejected(Rejection::from_code(code)?),
        _ => return None,
    })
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
