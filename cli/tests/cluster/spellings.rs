//! One page under several paths is no crowd.

use std::fs;
use std::os::unix::fs::symlink;

use crate::Folder;

#[test]
fn spellings_with_one_line_in_the_map_are_one_object() {
    let others =
        "path,bytes\n./caf%C3%A9/,4000\nHTTP://Shop.example/café/index.html#top,5000\n/b,90000\nc,91000\n";
    for (table, page) in
        [(include_str!("cases/url-spellings.csv"), "/a.html"), (others, "/caf%C3%A9/index.html")]
    {
        let clustered = Folder::with_input(table).cluster("--min-size 2");
        assert_eq!(clustered.json["objects"], 3);
        assert_eq!(clustered.map.values().collect::<Vec<_>>(), [&80; 3]);
        assert!(clustered.map.contains_key(page), "{:?}", clustered.map);
    }
}

#[test]
fn spellings_that_need_their_own_lines_count_once_and_share_a_class() {
    let folder = Folder::with_input(
        "url,bytes\n/docs,5000\n/docs/,5000\n/docs//?utm_source=a,5000\n/p?id=1,90000\n/p?id=2,91000\n",
    );
    let clustered = folder.cluster("--min-size 2");
    assert_eq!(clustered.json["objects"], 3);
    assert_eq!(clustered.map.values().collect::<Vec<_>>(), [&80; 5]);
    assert_eq!(folder.cluster("--min-size 2 --keep-query").json["objects"], 4);
    Folder::with_input("5000 /Ob_River\n5000 /Ob_river\n")
        .cluster("--min-size 2")
        .says("only in letter case: 1");
}

#[test]
fn links_to_one_file_count_once_and_share_a_class() {
    let folder = Folder::new();
    for (name, size) in [("v2/100%.html", 5000), ("b", 90_000), ("c", 90_000)] {
        folder.write(&format!("input/{name}"), vec![0; size]);
    }
    let site = folder.0.path().join("input");
    symlink("v2", site.join("latest")).unwrap();
    fs::hard_link(site.join("v2/100%.html"), site.join("copy")).unwrap();
    let clustered = folder.cluster("--min-size 2");
    assert_eq!(clustered.json["objects"], 3);
    assert_eq!(clustered.map.values().collect::<Vec<_>>(), [&79; 5]);
}

#[test]
fn the_map_is_checked_for_paths_that_are_alone() {
    let folder = Folder::with_input("100 /a\n110 /b\n90000 /secret\n90000 /secret/\n");
    folder.cluster("--max-factor 2").says("what was fetched: 1, such as \"/secret\" in c79");
    assert!(!folder.cluster("--min-size 2").stderr.contains("warning"));
}
