//! Whole audits of synthetic captures, with known leaks and known artefacts.

use std::fs;

use clap::Parser;
use etherparse::PacketBuilder;
use fastrand::Rng;
use pacer_audit::command::{self, Args};
use pacer_audit::{Audit, Verdict};

#[derive(Parser)]
struct Cli {
    #[command(flatten)]
    args: Args,
}

/// A fetch through a tunnel. Times are in microseconds.
#[derive(Clone, Copy)]
struct Fetch {
    delay: u32,
    cells: u32,
    request_cells: u32,
    /// Whether the capture shows each batch of two cells as one frame.
    offloaded: bool,
    /// Notes long before and after it.
    stray_notes: u32,
    /// If it is a session of two exchanges, the pause between them.
    pause: Option<u32>,
    client_port: u16,
}

const USUAL: Fetch = Fetch {
    delay: 10_000,
    cells: 20,
    request_cells: 4,
    offloaded: false,
    stray_notes: 0,
    pause: None,
    client_port: 50_000,
};

impl Fetch {
    fn pcap(self, second: u32, random: &mut Rng) -> Vec<u8> {
        let mut frames = Vec::new();
        let mut at = 100_000 + random.u32(..50_000);
        for pause in [0].into_iter().chain(self.pause) {
            at += pause;
            for _ in 0..self.request_cells {
                at += random.u32(50..400);
                frames.push((at, false, 1232));
            }
            // A busy machine sometimes delays a response, and the network sometimes loses a cell.
            at += self.delay + random.u32(..150) + if random.u32(..50) == 0 { random.u32(..2000) } else { 0 };
            for _ in 0..self.cells / 2 {
                at += 185 + random.u32(..30);
                frames.extend(if self.offloaded {
                    vec![(at, true, 2464)]
                } else {
                    vec![(at, true, 1232); 2]
                });
                frames.push((at + random.u32(1000..1300), false, 200));
            }
            if self.cells > 0 && random.u32(..20) == 0 {
                frames.push((at + 6000, true, 1232));
            }
        }
        frames
            .extend((0..self.stray_notes).flat_map(|note| [(note, true, 200), (900_000 + note, false, 200)]));

        let mut file =
            [0xa1b2_c3d4, 0x0004_0002, 0, 0, 64, 101u32].map(u32::to_le_bytes).as_flattened().to_vec();
        for (at, down, size) in frames {
            let (server, client) = (([1; 4], 7443), ([2; 4], self.client_port));
            let (from, to) = if down { (server, client) } else { (client, server) };
            let (mut ip, payload) = (Vec::new(), vec![if size == 200 { 4 } else { 3 }; size]);
            PacketBuilder::ipv4(from.0, to.0, 9).udp(from.1, to.1).write(&mut ip, &payload).unwrap();
            file.extend([second, at, 64, ip.len().try_into().unwrap()].map(u32::to_le_bytes).as_flattened());
            file.extend(&ip[..64]);
        }
        file
    }
}

/// Audits so many captures of each fetch. Consecutive groups of `per_label` of them share a label.
fn audit_with(
    fetches: &[(Fetch, usize)],
    per_label: usize,
    seed: Option<u64>,
    flags: &[&str],
) -> anyhow::Result<Audit> {
    let (dir, mut random) = (tempfile::tempdir()?, Rng::with_seed(seed.unwrap_or(0)));
    let mut order: Vec<_> =
        fetches.iter().enumerate().flat_map(|(index, &(_, count))| vec![index; count]).collect();
    if seed.is_some() {
        random.shuffle(&mut order);
    }
    for (index, second) in order.into_iter().zip(0..) {
        let folder = dir.path().join((index / per_label).to_string());
        fs::create_dir_all(&folder)?;
        fs::write(folder.join(format!("{second}.pcap")), fetches[index].0.pcap(second, &mut random))?;
    }
    command::audit(&Cli::parse_from(["audit", dir.path().to_str().unwrap()].iter().chain(flags)).args)
}

fn try_audit(labels: &[(Fetch, usize)], shuffled: bool) -> anyhow::Result<Audit> {
    audit_with(labels, 1, shuffled.then_some(7), &[])
}

/// The verdict if `count` of one label's 50 captures are `other`.
fn with_minority(other: Fetch, count: usize, seed: u64) -> Verdict {
    audit_with(&[(other, count), (USUAL, 50 - count), (USUAL, 50)], 2, Some(seed), &[]).unwrap().verdict
}

fn against_usual(other: Fetch, counts: [usize; 2]) -> Verdict {
    let audit = try_audit(&[(USUAL, counts[0]), (other, counts[1])], true).unwrap();
    assert_eq!(audit.warnings, [""; 0]);
    audit.verdict
}

#[test]
fn equal_traffic_passes_even_with_unbalanced_labels() {
    assert_eq!(against_usual(USUAL, [50, 50]), Verdict::Pass);
    assert_eq!(against_usual(USUAL, [300, 30]), Verdict::Pass);
}

#[test]
fn a_delay_of_200_microseconds_is_caught() {
    assert_eq!(against_usual(Fetch { delay: 10_200, ..USUAL }, [20, 20]), Verdict::Leak);
    assert_eq!(against_usual(Fetch { delay: 10_200, ..USUAL }, [300, 15]), Verdict::Leak);
}

#[test]
fn a_count_in_either_direction_is_caught() {
    assert_eq!(against_usual(Fetch { cells: 22, ..USUAL }, [20, 20]), Verdict::Leak);
    assert_eq!(against_usual(Fetch { request_cells: 5, ..USUAL }, [20, 20]), Verdict::Leak);
}

#[test]
fn offloads_and_stray_notes_are_no_leak() {
    assert_eq!(against_usual(Fetch { offloaded: true, stray_notes: 3, ..USUAL }, [50, 50]), Verdict::Pass);
}

#[test]
fn too_few_captures_never_pass() {
    assert_eq!(against_usual(USUAL, [20, 20]), Verdict::Inconclusive);
    assert_eq!(against_usual(USUAL, [300, 10]), Verdict::Inconclusive);
    assert!(try_audit(&[(USUAL, 50), (USUAL, 4)], true).unwrap_err().to_string().contains("too few"));
    assert!(try_audit(&[(USUAL, 50)], true).unwrap_err().to_string().contains("DIR/LABEL"));
}

#[test]
fn labels_captured_in_runs_draw_a_warning() {
    assert!(try_audit(&[(USUAL, 20), (USUAL, 20)], false).unwrap().warnings[0].contains("in runs"));
}

#[test]
fn the_seed_decides_the_result() {
    let [first, second] = [(); 2].map(|()| format!("{:?}", try_audit(&[(USUAL, 10); 3], true).unwrap()));
    assert_eq!(first, second);
}

#[test]
fn a_leak_in_a_minority_of_the_fetches_is_caught() {
    for seed in 0..5 {
        assert_eq!(with_minority(Fetch { cells: 40, ..USUAL }, 20, seed), Verdict::Leak);
        assert_eq!(with_minority(Fetch { delay: 14_000, ..USUAL }, 15, seed), Verdict::Leak);
    }
}

#[test]
fn a_few_odd_shapes_in_one_label_never_pass() {
    assert_eq!(with_minority(Fetch { cells: 40, ..USUAL }, 6, 1), Verdict::Inconclusive);
}

#[test]
fn heartbeats_alone_never_pass() {
    let idle = Fetch { cells: 0, request_cells: 0, stray_notes: 5, ..USUAL };
    assert_eq!(try_audit(&[(idle, 50); 2], true).unwrap().verdict, Verdict::Inconclusive);
}

#[test]
fn a_session_shows_its_exchanges_and_the_pauses_between_them() {
    let session = |pause| Fetch { pause: Some(pause), ..USUAL };
    let verdict = |a, b| try_audit(&[(a, 50), (b, 50)], true).unwrap().verdict;
    assert_eq!(verdict(session(300_000), session(300_000)), Verdict::Pass);
    assert_eq!(verdict(session(300_000), session(301_000)), Verdict::Leak);
    assert_eq!(verdict(session(300_000), USUAL), Verdict::Leak);
}

#[test]
fn the_smallest_leaks_that_a_pass_names_are_caught() {
    let pass = serde_json::to_value(try_audit(&[(USUAL, 50); 2], true).unwrap()).unwrap();
    let number =
        |pointer| u32::try_from(pass["sensitivity"].pointer(pointer).unwrap().as_u64().unwrap()).unwrap();
    assert_eq!(with_minority(Fetch { cells: 40, ..USUAL }, number("/shape/0") as usize, 1), Verdict::Leak);
    assert_eq!(
        with_minority(Fetch { delay: 50_000, ..USUAL }, number("/timing/0") as usize, 1),
        Verdict::Leak
    );
    let later = Fetch { delay: USUAL.delay + number("/delay").div_ceil(1000), ..USUAL };
    assert!(later.delay < USUAL.delay + 150, "{pass}");
    assert_eq!(against_usual(later, [50, 50]), Verdict::Leak);
}

/// At the default rate, 200 audits expect one alarm, which says little. So this one sets the highest rate.
#[test]
fn clean_data_sets_raise_no_more_alarms_than_stated() {
    let is_alarm = |&seed: &u64| {
        let counts = [&[12, 12][..], &[20, 6], &[8, 8, 8]][usize::try_from(seed % 3).unwrap()];
        let labels: Vec<_> = counts.iter().map(|&count| (USUAL, count)).collect();
        audit_with(&labels, 1, Some(seed), &["--false-alarms", "0.1"]).unwrap().verdict == Verdict::Leak
    };
    let alarms = (0..200).filter(is_alarm).count();
    println!("{alarms} alarms");
    assert!(alarms <= 20, "{alarms} of 200");
}

#[test]
fn an_export_has_signed_times_and_labels() {
    let dir = tempfile::tempdir().unwrap();
    let file = dir.path().join("traces.npz");
    let short = Fetch { cells: 0, ..USUAL };
    audit_with(
        &[(short, 5), (USUAL, 6)],
        1,
        Some(1),
        &["--port", "7443", "--export", file.to_str().unwrap()],
    )
    .unwrap();
    let mut archive = zip::ZipArchive::new(fs::File::open(file).unwrap()).unwrap();
    let [x, y] = ["X.npy", "y.npy"].map(|name| {
        let mut bytes = Vec::new();
        std::io::copy(&mut archive.by_name(name).unwrap(), &mut bytes).unwrap();
        bytes
    });
    assert!(
        y[10..].starts_with(b"{'descr': '<i8', 'fortran_order': False, 'shape': (11,)}") && y[127] == b'\n'
    );
    let y: Vec<_> = y[128..].as_chunks().0.iter().copied().map(i64::from_le_bytes).collect();
    assert_eq!(y, [0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1]);
    let x: Vec<_> = x[128..].as_chunks().0.iter().copied().map(f64::from_le_bytes).collect();
    let rows: Vec<_> = x.chunks(x.len() / y.len()).collect();
    assert!(rows[0][..4].iter().all(|&time| time > 0.0) && rows[0][4..].iter().all(|&time| time == 0.0));
    assert!((-0.014..-0.010).contains(&rows[5][4]), "the response's first packet is at {}", rows[5][4]);
}

#[test]
fn two_ends_on_one_port_still_have_directions() {
    let [own, shared] = [50_000, 7443]
        .map(|client_port| try_audit(&[(Fetch { client_port, ..USUAL }, 10); 2], true).unwrap());
    assert_eq!(format!("{own:?}"), format!("{shared:?}"));
}
