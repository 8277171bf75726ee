//! The command, from files as people save them to files that a server reads.

use std::fs;
use std::path::Path;

use clap::Parser;
use pacer_abi::{Name, Schedule};
use pacer_cluster::command::{Args, documents};
use pacer_profiler::{Map, read};
use serde_json::{Value, json};

#[derive(Parser)]
struct Cli {
    #[command(flatten)]
    args: Args,
}

/// Runs in `dir`, where `@name` is a file there.
fn run_in(dir: &Path, args: &str) -> Result<Value, String> {
    let words =
        args.split_whitespace().map(|word| word.strip_prefix('@').map_or(word.into(), |name| dir.join(name)));
    let cli = Cli::try_parse_from(["cluster".into(), "--json".into()].into_iter().chain(words));
    let mut out = Vec::new();
    documents(&cli.map_err(|error| error.to_string())?.args, &mut out)
        .map_err(|error| format!("{error:#}"))?;
    Ok(serde_json::from_slice(&out).unwrap())
}

fn run(input: impl AsRef<[u8]>, args: &str) -> Result<Value, String> {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("input"), input).unwrap();
    run_in(dir.path(), &format!("@input {args}"))
}

fn ceilings(result: &Value) -> Vec<u64> {
    result["clusters"]
        .as_array()
        .unwrap()
        .iter()
        .map(|cluster| cluster["ceiling"].as_u64().unwrap())
        .collect()
}

#[test]
fn every_spelling_reads_alike() {
    let utf16: Vec<u8> = "\u{feff}0\r\n70\r\n1500".encode_utf16().flat_map(u16::to_le_bytes).collect();
    let texts = [
        "1500\n0\n70\n",
        "\u{feff}# sizes\r\n1500\r\n\r\n 0 \r\n70",
        "My site\rbytes\r1,500\r0\r70.0\r",
        "  1500 a b.html\n     0 c\n    70 d\n  1570 total\n",
        "1500\t./a\n0\t./b\n70\t./c\n",
        ",0\n/a,1500\n/b,0\n/c,70\n",
        "```csv\n,0.0\n/a,1500.0\n/b,0.0\n/c,7e1\n```\n",
        ",0\n0,1500\n1,0\n2,70\n",
        "/a,1500,3\n/b,0,1\n/c,70,2\n",
        "Export;;\n\nViews;URL;Size (bytes)\n3;\"/a;1\";1 500\n1;/b;0\n2;/c;70,00\n;;\n",
        "path,bytes\n/a,\"1,500\"\n/b,0\n/c,70\n/c,60\nTotal,1630\n",
    ];
    for input in texts.map(str::as_bytes).into_iter().chain([&utf16[..]]) {
        let result = run(input, "--min-size 1").map(|result| (result["objects"].clone(), ceilings(&result)));
        assert_eq!(result, Ok((json!(3), vec![0, 70, 1500])), "{}", input.escape_ascii());
    }
}

#[test]
fn bad_input_is_explained() {
    let many: String = (1..5000).map(|i| format!("{}\n", i * 2000)).collect();
    for (input, args, complaint) in [
        ("", "", "found no sizes"),
        ("path,bytes\n", "", "found no sizes"),
        ("1\n2\n", "--min-size 3", "use --min-size 2 or less"),
        ("1\n2\n", "--min-size 0", "--min-size"),
        ("1\r\n\r\n-2\r\n", "", "line 3: \"-2\" is not a size"),
        ("1\n12 kB\n", "", "line 2"),
        ("1\n12.000\n", "", "thousands"),
        ("99999999999999999999\n", "", "above the limit"),
        ("1,234\n5,678\n", "", "--size-column"),
        ("path,size_kb\n/a,1\n", "", "not in bytes"),
        ("path,bytes\n/a,1\n/b,1,500\n", "", "row 3"),
        ("1\n", "--min-size 1 --objective popularity", "--weights"),
        ("1\n", "--min-size 1 --map @map", "needs each object's path"),
        ("99999999999\n", "--min-size 1 --classes @classes", "steady class"),
        (&many, "--min-size 1 --classes @classes", "--min-size 2 is sure to fit"),
    ] {
        let error = run(input, args).unwrap_err();
        assert!(error.contains(complaint), "{complaint}: {error}");
    }
}

#[test]
fn a_log_gives_each_path_once() {
    let log: String = [
        ("GET /a%20b?v=1", "200 100"),
        ("GET /a%20%62?v=2", "200 90 \"-\" \"curl\""),
        ("GET /", "200 400"),
        ("GET /index.html", "200 400"),
        ("GET /q\\\"x", "200 -"),
        ("GET /gone", "404 7"),
        ("GET /film", "206 8"),
        ("HEAD /head", "200 0"),
    ]
    .map(|(request, answer)| {
        format!("::1 - - [01/Jan/2026:00:00:00 +0000] \"{request} HTTP/1.1\" {answer}\n")
    })
    .concat();
    assert_eq!(ceilings(&run(&log, "--min-size 1").unwrap()), [0, 100, 400]);
    assert_eq!(ceilings(&run(&log, "--min-size 1 --keep-query").unwrap()), [0, 90, 100, 400]);
    assert_eq!(run(&log, "--min-size 3").unwrap()["popularity_padding"], json!((400.0 + 2.0 * 3.0) / 5.0));
}

#[test]
fn weights_are_joined_by_path_and_move_the_cut() {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("sizes"), ",0\n/a,10\n/b,11\n/c,12\n/d,50\n/e,51\n").unwrap();
    fs::write(dir.path().join("views"), ",0\n/b,900\n/c,-1\n/a,1\n").unwrap();
    assert_eq!(ceilings(&run_in(dir.path(), "@sizes --min-size 2").unwrap()), [12, 51]);
    assert_eq!(ceilings(&run_in(dir.path(), "@sizes --min-size 2 --weights @views").unwrap()), [11, 51]);
}

#[test]
fn each_file_fits_a_class_that_a_server_may_name() {
    let dir = tempfile::tempdir().unwrap();
    let files = [("empty", 0), ("a b", 137), ("100%41", 9000), ("docs/index.html", 90_000), (".secret", 1)];
    fs::create_dir_all(dir.path().join("site/docs")).unwrap();
    for (name, size) in files {
        fs::write(dir.path().join("site").join(name), vec![0; size]).unwrap();
    }
    let result =
        run_in(dir.path(), "@site --min-size 2 --classes @classes --map @map --report @page").unwrap();
    assert_eq!(result["clusters"], json!([{"ceiling": 137, "count": 2}, {"ceiling": 90_000, "count": 2}]));
    assert!(fs::read_to_string(dir.path().join("page")).unwrap().contains("<svg"));

    let classes = pacer_config::Config::load(dir.path().join("classes")).unwrap().classes;
    let exchange = |name: Name| match classes.iter().find(|class| class.name == name).unwrap().schedule {
        Schedule::Exchange(exchange) => exchange,
        Schedule::Steady(_) => panic!("{name} is steady"),
    };
    let map = Map::load(&dir.path().join("map")).unwrap();
    let default = exchange(Name::DEFAULT);
    for (target, ceiling) in [("/empty", 137), ("/a%20b", 137), ("/100%2541", 90_000), ("/docs/", 90_000)] {
        let class = exchange(map.get(target.as_bytes()).unwrap());
        assert_eq!(class.cells, u32::div_ceil(ceiling + 1024, 1160));
        assert!(default.may_name(&class));
    }
    assert_eq!((default.cells, map.fallback()), (2, map.get(b"/docs/")));

    // With no map to name a larger class, `default` must hold every file.
    run_in(dir.path(), "@site --min-size 2 --classes @alone").unwrap();
    let alone = pacer_config::load_classes(dir.path().join("alone")).unwrap();
    assert!(matches!(alone[0].schedule, Schedule::Exchange(default) if default.cells == 79));
}

#[test]
fn stray_bytes_matter_only_in_a_path_that_goes_into_a_map() {
    let in_a_title = b"path;bytes;title\r/caf\xc3\xa9;1\xa0500;caf\xe9\r/b;70;x\r";
    assert_eq!(ceilings(&run(in_a_title, "--min-size 1 --map @map").unwrap()), [70, 1500]);
    for input in [&b"path,bytes\r\n\r\n/caf\xe9,1\r\n/caf\xe8,2"[..], b"# sizes\n\n1 /caf\xe9\n2 /caf\xe8\n"]
    {
        assert_eq!(ceilings(&run(input, "--min-size 1").unwrap()), [1, 2]);
        let error = run(input, "--min-size 1 --map @map").unwrap_err();
        assert!(error.contains("input: line 3: cannot decode") && error.contains("as UTF-8"), "{error}");
    }
}

#[test]
fn a_log_keeps_its_paths_beside_stray_bytes_and_names_one_that_it_leaves_out() {
    let dir = tempfile::tempdir().unwrap();
    let log = b"::1 - - [t] \"GET /caf\xc3\xa9 HTTP/1.1\" 200 5 \"\xff\"\n::1 - - [t] \"GET /\xe9 HTTP/1.1\" 200 6\n";
    fs::write(dir.path().join("log"), log).unwrap();
    let objects = read::objects(&dir.path().join("log"), &read::Options::default()).unwrap();
    assert_eq!(objects.paths, ["/caf\u{e9}"]);
    assert!(objects.notes[1].contains("log: line 2: cannot decode"), "{:?}", objects.notes);
}
