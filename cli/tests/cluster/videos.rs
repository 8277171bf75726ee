//! Folders of DASH and HLS streams.

use std::fs::File;

use serde_json::json;

use crate::{Clustered, Folder};

/// Each title's segments, in bytes.
const TITLES: [(&str, [usize; 3]); 2] = [("cats", [2000, 9000, 3000]), ("tax", [12_000, 4000, 15_000])];

/// One way in which each title is packaged. `TITLE` stands for its name, and `#` for a segment's number.
struct Packaging {
    manifest: &'static str,
    /// Beside the manifest.
    segment: &'static str,
    /// Its sizes, in sixtieths of those in [`TITLES`].
    scale: usize,
}

fn packaged(manifest: &'static str, segment: &'static str, scale: usize) -> Packaging {
    Packaging { manifest, segment, scale }
}

fn site(packagings: &[Packaging]) -> Folder {
    let folder = Folder::new();
    for (title, sizes) in TITLES {
        for Packaging { manifest, segment, scale } in packagings {
            let [manifest, segment] =
                [&format!("input/{manifest}"), *segment].map(|name| name.replace("TITLE", title));
            let (beside, _) = manifest.rsplit_once('/').unwrap();
            let mut playlist = "#EXTM3U\n#EXT-X-VERSION:3\n#EXT-X-TARGETDURATION:4\n".to_owned();
            for (number, size) in sizes.into_iter().enumerate() {
                let name = segment.replace('#', &number.to_string());
                folder.write(&format!("{beside}/{name}"), vec![0; size * scale / 60]);
                playlist += &format!("#EXTINF:4.0,\n{name}\n");
            }
            let mpd = format!(
                r#"<MPD xmlns="urn:mpeg:dash:schema:mpd:2011" type="static" mediaPresentationDuration="PT12S">
                <Period><AdaptationSet mimeType="video/mp4"><SegmentTemplate media="{}" duration="4" startNumber="0"/>
                <Representation id="v" bandwidth="8000"/></AdaptationSet></Period></MPD>"#,
                segment.replace('#', "$Number$")
            );
            folder.write(
                &manifest,
                if manifest.ends_with(".mpd") { mpd } else { playlist + "#EXT-X-ENDLIST\n" },
            );
        }
    }
    folder
}

/// Checks that the two titles make one cluster, and that each path of one has the class of the other's.
#[track_caller]
fn titles_hide_each_other(site: &Folder) -> Clustered {
    let clustered = site.cluster("--min-size 2");
    assert_eq!(clustered.json["videos"], 2);
    assert_eq!(clustered.each("count").collect::<Vec<_>>(), [2]);
    for (path, cells) in &clustered.map {
        assert_eq!(clustered.map[&path.replace("cats", "tax")], *cells, "{path}");
    }
    clustered
}

#[test]
fn a_title_in_dash_and_hls_is_one_video() {
    for packagings in [
        [packaged("TITLE/dash/m.mpd", "s#.m4s", 60), packaged("TITLE/hls/m.m3u8", "s#.ts", 65)],
        [packaged("dash/TITLE/manifest.mpd", "s#.m4s", 60), packaged("HLS/TITLE/index.m3u8", "s#.ts", 65)],
        [packaged("TITLE.mpd", "TITLE-#.m4s", 60), packaged("TITLE.m3u8", "TITLE-#.ts", 65)],
    ] {
        let clustered = titles_hide_each_other(&site(&packagings));
        assert_eq!(
            clustered.json["clusters"][0]["ceilings"],
            json!([[12_000, 9000, 15_000], [13_000, 9750, 16_250]])
        );
        clustered.says("packaged more than once: 2");
        assert!(!clustered.stderr.contains("warning"), "{}", clustered.stderr);
    }
}

#[test]
fn playlists_without_a_master_are_one_video() {
    for packagings in [
        [packaged("TITLE/600k.m3u8", "600k-#.ts", 60), packaged("TITLE/700k.m3u8", "700k-#.ts", 72)],
        [packaged("TITLE/720p/index.m3u8", "#.ts", 60), packaged("TITLE/1080p/index.m3u8", "#.ts", 72)],
        [packaged("TITLE_low.m3u8", "TITLE_low#.ts", 60), packaged("TITLE_high.m3u8", "TITLE_high#.ts", 72)],
    ] {
        let clustered = titles_hide_each_other(&site(&packagings));
        assert_eq!(
            clustered.json["clusters"][0]["ceilings"],
            json!([[12_000, 9000, 15_000], [14_400, 10_800, 18_000]])
        );
    }
}

#[test]
fn twins_whose_names_do_not_show_it_get_a_warning() {
    let site =
        site(&[packaged("TITLE/stream_0.m3u8", "0-#.ts", 60), packaged("TITLE/stream_1.m3u8", "1-#.ts", 72)]);
    site.cluster("--min-size 2").says("\"cats/stream_0.m3u8\" and \"cats/stream_1.m3u8\" share a cluster");
}

#[test]
fn segments_are_known_by_their_manifest_whatever_their_extension() {
    titles_hide_each_other(&site(&[packaged("TITLE/m.mpd", "s#.m4f", 60)]));
    titles_hide_each_other(&site(&[packaged("TITLE/m.m3u8", "chunk#", 60)]));
}

#[test]
fn videos_among_many_documents_get_a_note() {
    let site = site(&[packaged("TITLE/m.m3u8", "s#.ts", 60)]);
    (0..10).for_each(|page| site.write(&format!("input/{page}.html"), "a page"));
    site.cluster("--min-size 2").says("--videos");
    assert_eq!(site.cluster("--min-size 2 --documents").stderr, "");
}

#[test]
fn files_in_no_playlist_get_classes_that_carry_them() {
    let site = site(&[packaged("TITLE/m.m3u8", "s#.ts", 60)]);
    site.write("input/player.js", [0; 60_000]);
    let clustered = titles_hide_each_other(&site);
    assert_eq!((clustered.map["/player.js"], clustered.map["/cats/m.m3u8"]), (53, 1));
    clustered
        .says("files in no manifest, with a class for each type: 1, of which the largest is \"/player.js\"");

    // A poster's size would name its title.
    site.write("input/cats/poster.jpg", [0; 3000]);
    site.write("input/tax/poster.jpg", [0; 30_000]);
    File::create(site.0.path().join("input/source.mov")).unwrap().set_len(1 << 35).unwrap();
    let clustered = titles_hide_each_other(&site);
    assert_eq!(clustered.map["/cats/poster.jpg"], 27);
    clustered.says("too large for any class: 1, of which the largest is \"/source.mov\"");
}

#[test]
fn the_map_is_checked_for_classes_of_one_video() {
    let table = "video,segment,bytes\na,0,100\na,1,50000\na,2,50000\nb,0,100\n";
    Folder::with_input(table).cluster("--min-size 2").says("what was fetched: 2, such as \"/a/1\" in c44");
}
