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
}

const USUAL: Fetch = Fetch { delay: 10_000, cells: 20, request_cells: 4, offloaded: false, stray_notes: 0 };

impl Fetch {
    fn pcap(self, second: u32, random: &mut Rng) -> Vec<u8> {
        let mut frames = Vec::new();
        let mut at = 100_000 + random.u32(..50_000);
        for _ in 0..self.request_cells {
            at += random.u32(50..400);
            frames.push((at, false, 1232));
        }
        at += self.delay + random.u32(..150);
        for batch in 0..self.cells / 2 {
            let at = at + 200 * batch + random.u32(..30);
            frames.extend(if self.offloaded { vec![(at, true, 2464)] } else { vec![(at, true, 1232); 2] });
            frames.push((at + random.u32(1000..1300), false, 200));
        }
        frames
            .extend((0..self.stray_notes).flat_map(|note| [(note, true, 200), (900_000 + note, false, 200)]));

        let mut file =
            [0xa1b2_c3d4, 0x0004_0002, 0, 0, 64, 101u32].map(u32::to_le_bytes).as_flattened().to_vec();
        for (at, down, size) in frames {
            let (from, to) = if down { (7443, 50_000) } else { (50_000, 7443) };
            let (mut ip, payload) = (Vec::new(), vec![if size == 200 { 4 } else { 3 }; size]);
            PacketBuilder::ipv4([1; 4], [2; 4], 9).udp(from, to).write(&mut ip, &payload).unwrap();
            file.extend([second, at, 64, ip.len().try_into().unwrap()].map(u32::to_le_bytes).as_flattened());
            file.extend(&ip[..64]);
        }
        file
    }
}

fn try_audit(labels: &[(Fetch, usize)], shuffled: bool) -> anyhow::Result<Audit> {
    let (dir, mut random) = (tempfile::tempdir()?, Rng::with_seed(7));
    let mut order: Vec<_> =
        labels.iter().enumerate().flat_map(|(label, &(_, count))| vec![label; count]).collect();
    if shuffled {
        random.shuffle(&mut order);
    }
    for (label, second) in order.into_iter().zip(0..) {
        let folder = dir.path().join(label.to_string());
        fs::create_dir_all(&folder)?;
        fs::write(folder.join(format!("{second}.pcap")), labels[label].0.pcap(second, &mut random))?;
    }
    command::audit(&Cli::parse_from(["audit".as_ref(), dir.path()]).args)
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
