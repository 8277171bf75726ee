//! Listings of files, and tables.

use crate::{Folder, gives_the_site, is_refused, lines};

const FIX: &str = "find . -type f -printf";

#[test]
fn long_listings_are_named() {
    is_refused(include_str!("cases/find-ls.txt"), &["line 1", "`find -ls`", FIX]);
    let long = lines("-rw-r--r--. 1 web web SIZE Mar  1 09:00 .PATH");
    is_refused(&format!("total 560\n{long}"), &["`ls -l`", FIX]);
    is_refused(&lines("8812000 -rw-r--r-- 1 web web SIZE Mar  1 09:00 .PATH"), &["long listing", FIX]);
    is_refused(&lines("-rw-r--r-- web/web SIZE 2026-03-01 09:00 .PATH"), &["`tar -tv`", FIX]);
}

#[test]
fn a_list_with_more_columns_is_refused() {
    for line in [
        "12 340 SIZE .PATH",
        "4038471504 SIZE a.html",
        "PATH SIZE 17",
        "SIZE 2026-03-01 09:00 a",
        "7 web .PATH",
    ] {
        is_refused(&lines(line), &["more than a size and a path", FIX]);
    }
    let names = "100 01 Intro.mp3\n200 1984 and after.pdf\n300 part 2\n600 total\n";
    assert_eq!(Folder::with_input(names).cluster("--min-size 1").ceilings(), [100, 200, 300]);
}

#[test]
fn blocks_are_not_taken_for_bytes() {
    is_refused(include_str!("cases/du-blocks.txt"), &["`du`", "blocks", FIX]);
    is_refused("16\tsite/a.html\n472\tsite/img/b.jpg\n472\tsite/img\n488\tsite\n", &["blocks", FIX]);
    is_refused("1\tsite/a.html\n1\tsite/b.html\n3\tsite/c.jpg\n3\tsite\n", &["blocks", FIX]);
    is_refused("total 556\n  8 about.html\n304 photo.jpg\n", &["`ls -s`", FIX]);
    is_refused("8.0K\t./index.html\n304K\t./photo.jpg\n316K\t.\n", &["`du -h`", FIX]);
    is_refused("Size (kB)\n8\n304\n", &["not in bytes"]);
    // Without their folders, or from a file system with other steps, blocks can only be suspected.
    for list in ["8 about.html\n304 photo.jpg\n", "5\t./a.html\n9\t./b.html\n305\t./c.jpg\n320\t.\n"] {
        Folder::with_input(list).cluster("--min-size 1").says("look like blocks");
    }
}

#[test]
fn folders_hide_nobody() {
    gives_the_site(include_str!("cases/du-directories.txt")).says("left out as folders: 2");
    // From a du that gives folders no size of their own, with a total; and from find, which does not add up.
    gives_the_site(&(lines("SIZE\twww/docsPATH") + "561300\twww/docs\n561300\twww/\n561300\ttotal\n"))
        .says("keeps the \"www\"");
    gives_the_site(&(lines("SIZE\t2026-03-01 09:00\t.PATH") + "565396\t2026-03-01 09:00\t.\n"));
    gives_the_site(&("4096 .\n4096 ./empty\n12288 ./docs\n".to_owned() + &lines("SIZE ./docsPATH")));
    is_refused("15396\t./docs\n90500\t./img\n569492\t.\n", &["only folders", FIX]);
}

#[test]
fn a_page_may_have_pages_below_it() {
    let clustered =
        Folder::with_input("9000 /\n5000 /docs\n700 /docs/a\n900 /docs/b\n").cluster("--min-size 1");
    assert_eq!(clustered.ceilings(), [700, 900, 5000, 9000]);
}

#[test]
fn a_column_is_not_a_size_just_for_holding_numbers() {
    is_refused(&("url,status\n".to_owned() + &lines("PATH,200")), &["--size-column"]);
    is_refused(&("url,Load time (ms)\n".to_owned() + &lines("PATH,SIZE")), &["--size-column"]);
    is_refused(&("/a,n/a\n".to_owned() + &lines("PATH,SIZE")), &["the row of \"/a\" has no size"]);
    gives_the_site(&("url,Größe\n".to_owned() + &lines("PATH,SIZE")))
        .says("took the column \"Größe\" as bytes");
    let crawl =
        "Address;Status Code;Size\nhttps://a/old;301;162\n".to_owned() + &lines("https://aPATH;200;SIZE");
    gives_the_site(&crawl).says("other than 200: 1");
}

#[test]
fn statuses_and_other_units_are_not_taken_for_bytes() {
    is_refused(&lines("https://example.comPATH,200,SIZE"), &["HTTP statuses", "url,status,bytes"]);
    gives_the_site(&format!("url,status,bytes\n{}", lines("https://example.comPATH,200,SIZE")));
    is_refused(&format!("path,size,unit\n{}", lines("PATH,SIZE,KB")), &["\"KB\"", "convert"]);
    gives_the_site(&format!("path,size,unit\n{}", lines("PATH,SIZE,B")));
}

#[test]
fn paths_of_a_disk_become_a_site_s_or_are_named() {
    gives_the_site(&lines("SIZE .PATH").replace('/', "\\"));
    for line in ["SIZE /srv/wwwPATH", "SIZE C:/inetpubPATH"] {
        gives_the_site(&lines(line)).says("match no request");
    }
}
