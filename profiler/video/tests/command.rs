//! From files on disk to the map that `pacer serve` reads.

use std::fs;
use std::path::Path;

use pacer_config::Config;
use pacer_profiler::{Map, Output, Wire};
use pacer_video::{Options, command, recognises};
use tempfile::{TempDir, tempdir};

/// Four videos of two segments, in cells. The first and third are alike, as are the other two.
const CELLS: [[usize; 2]; 4] = [[10, 50], [48, 12], [11, 47], [51, 9]];
const CEILINGS: [[usize; 2]; 2] = [[11, 50], [51, 12]];

const WIRE: Wire = Wire { delay: 10_000_000, spacing: 200_000, header_bytes: 0, cell_size: 1232 };

fn write(input: &Path, min_size: usize, wire: Wire) -> Result<(Map, Config), String> {
    let out = tempdir().unwrap();
    let (classes, map) = (out.path().join("classes.toml"), out.path().join("map"));
    let options = Options { min_size, classes: Some(classes.clone()), map: Some(map.clone()), wire };
    let output = Output { json: false, report: Some(out.path().join("report.html")) };
    command::run(input, &options, &output).map_err(|error| format!("{error:#}"))?;
    Ok((Map::load(&map).unwrap(), Config::load(classes).unwrap()))
}

fn cluster(input: &Path, min_size: usize) -> Result<Map, String> {
    write(input, min_size, WIRE).map(|(map, _)| map)
}

/// Each video has `lo` and `hi` segments, the latter twice the size, and these manifests.
fn site(manifests: &[(&str, &str)]) -> TempDir {
    let site = tempdir().unwrap();
    for (video, cells) in CELLS.iter().enumerate() {
        let write =
            |name: &str, bytes: &[u8]| fs::write(site.path().join(format!("{video}/{name}")), bytes).unwrap();
        fs::create_dir(site.path().join(video.to_string())).unwrap();
        for (cells, number) in cells.iter().zip(1..) {
            write(&format!("lo-0{number}.m4s"), &vec![0; cells * 1160]);
            write(&format!("hi-0{number}.m4s"), &vec![0; cells * 2320]);
        }
        write("init.mp4", &vec![0; video * 1160]);
        manifests.iter().for_each(|(name, text)| write(name, text.as_bytes()));
    }
    site
}

fn check(site: &TempDir, manifest: &str) {
    assert!(recognises(site.path()));
    let map = cluster(site.path(), 2).unwrap();
    for video in 0..4 {
        let class = |name: &str| map.get(format!("/{video}/{name}").as_bytes()).unwrap().to_string();
        for (cells, number) in CEILINGS[video % 2].iter().zip(1..) {
            assert_eq!(class(&format!("lo-0{number}.m4s")), format!("c{cells}"));
            assert_eq!(class(&format!("hi-0{number}.m4s")), format!("c{}", 2 * cells));
        }
        assert_eq!([class(manifest), class("init.mp4")], ["c3"; 2]);
    }
}

fn dash(segments: impl Fn(&str) -> String) -> TempDir {
    let (hi, lo) = (segments("hi"), segments("lo"));
    let text = format!(
        r#"<MPD xmlns="urn:mpeg:dash:schema:mpd:2011" mediaPresentationDuration="PT0M4.0S"><Period>
        <AdaptationSet mimeType="video/mp4"><SegmentTemplate initialization="init.mp4"/>
        <Representation id="hi" bandwidth="2000">{hi}</Representation>
        <Representation id="lo" bandwidth="1000">{lo}</Representation></AdaptationSet></Period></MPD>"#
    );
    site(&[("a.mpd", &text)])
}

const NUMBERED: &str = r#"<SegmentTemplate media="$RepresentationID$-$Number%02d$.m4s" duration="2"/>"#;

#[test]
fn dash_is_read_by_number_by_time_and_by_list() {
    check(&dash(|_| NUMBERED.into()), "a.mpd");
    let timeline = r#"<SegmentTimeline><S t="1" d="1" r="1"/></SegmentTimeline>"#;
    check(
        &dash(|id| format!(r#"<SegmentTemplate media="{id}-0$Time$.m4s">{timeline}</SegmentTemplate>"#)),
        "a.mpd",
    );
    let list = |id: &str| {
        format!(
            r#"<BaseURL>x/</BaseURL><SegmentList><Initialization sourceURL="../init.mp4"/>
            <SegmentURL media="../{id}-01.m4s"/><SegmentURL media="../{id}-02.m4s"/></SegmentList>"#
        )
    };
    check(&dash(list), "a.mpd");
}

#[test]
fn a_dangling_link_does_not_turn_videos_into_documents() {
    let site = dash(|_| NUMBERED.into());
    std::os::unix::fs::symlink("gone", site.path().join("latest")).unwrap();
    check(&site, "a.mpd");
}

#[test]
fn the_classes_set_the_cell_size_that_they_were_counted_in() {
    let (_, config) = write(dash(|_| NUMBERED.into()).path(), 2, Wire { cell_size: 8972, ..WIRE }).unwrap();
    assert_eq!(config.shaper.settings.engine.cell_size, 8972);
}

#[test]
fn an_hls_video_counts_once_with_all_its_playlists() {
    let media = |id| {
        format!(
            "#EXTM3U\r\n#EXT-X-MAP:URI=\"init.mp4\"\r\n#EXTINF:2,\r\n{id}-01.m4s\r\n#EXTINF:2,\r\n{id}-02.m4s"
        )
    };
    let master =
        "\u{feff}#EXTM3U\n#EXT-X-STREAM-INF:BANDWIDTH=2\nhi.m3u8\n#EXT-X-STREAM-INF:BANDWIDTH=1\nlo.m3u8";
    let site = site(&[("master.m3u8", master), ("hi.m3u8", &media("hi")), ("lo.m3u8", &media("lo"))]);
    check(&site, "lo.m3u8");
    assert!(cluster(site.path(), 5).unwrap_err().contains("use at most 4"));
}

#[test]
fn a_stream_that_cannot_be_mapped_is_refused() {
    let ranges = dash(|_| "<BaseURL>init.mp4</BaseURL><SegmentBase/>".into());
    assert!(cluster(ranges.path(), 2).unwrap_err().contains("byte ranges"));
    let short = dash(|_| NUMBERED.into());
    fs::remove_file(short.path().join("1/lo-02.m4s")).unwrap();
    assert!(cluster(short.path(), 2).unwrap_err().contains("1/a.mpd: line 4: it lists \"/1/lo-02.m4s\""));
}

#[test]
fn odd_tables_get_an_answer_or_a_reason() {
    let folder = tempdir().unwrap();
    let table = |text: &str, min_size| {
        fs::write(folder.path().join("t.csv"), text).unwrap();
        cluster(&folder.path().join("t.csv"), min_size)
    };
    assert!(table("", 1).unwrap_err().contains("t.csv: the file is empty"));
    assert!(table("video,segment,bytes", 1).unwrap_err().contains("no segments"));
    let zeros = "video,segment,bytes,path\na,0,0,a.ts\nb,0,0,/b.ts";
    assert!(table(zeros, 0).unwrap_err().contains("at least 1"));
    assert_eq!(table(zeros, 2).unwrap().get(b"/a.ts").unwrap().as_str(), "c1");
    assert!(!recognises(folder.path()));
}

#[test]
fn a_name_that_cannot_be_decoded_is_refused_only_where_it_makes_the_path() {
    let dir = tempfile::tempdir().unwrap();
    let input = dir.path().join("table.csv");
    fs::write(&input, b"video,segment,bytes,path\rcaf\xe9,1,5,/a\rcaf\xe8,1,6,/b").unwrap();
    assert!(cluster(&input, 2).unwrap().get(b"/b").is_some());
    for table in [&b"video,segment,bytes\r\rcaf\xe9,1,5"[..], b"video,segment,bytes,path\r\ra,1,5,/caf%E9"] {
        fs::write(&input, table).unwrap();
        let error = cluster(&input, 1).unwrap_err();
        assert!(error.contains("table.csv: line 3: ") && error.contains("UTF-8"), "{error}");
    }
}
