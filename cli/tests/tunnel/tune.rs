//! `pacer tune` on small sites. `cargo xtask bench tune` has a real one, with a real browser and a whole audit.

use std::fs;
use std::io::{self, BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::thread;

use pacer_abi::{Name, Schedule};
use pacer_config::{ClassSet, Map};

use crate::rig::{Home, refuses};

/// Serves the folder `www`, for as long as the tests run.
fn serve(home: &Home) -> SocketAddr {
    let (listener, root) = (TcpListener::bind("127.0.0.1:0").unwrap(), home.path("www"));
    fs::create_dir_all(&root).unwrap();
    let address = listener.local_addr().unwrap();
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let root = root.clone();
            thread::spawn(move || answer(&stream, &root));
        }
    });
    address
}

fn answer(mut stream: &TcpStream, root: &Path) -> io::Result<()> {
    let mut lines = BufReader::new(stream).lines().map_while(Result::ok);
    while let Some(request) = lines.next() {
        lines.find(String::is_empty);
        let path = PathBuf::from(&request.split([' ', '?']).nth(1).unwrap()[1..]);
        let (status, body) = fs::read(root.join(&path)).map_or((404, Vec::new()), |body| (200, body));
        let kind = path.extension().unwrap_or_default().display();
        let head = format!(
            "HTTP/1.1 {status} -\r\nContent-Type: text/{kind}\r\nContent-Length: {}\r\n\r\n",
            body.len()
        );
        stream.write_all(&[head.into_bytes(), body].concat())?;
    }
    Ok(())
}

fn put(home: &Home, name: &str, start: &str, bytes: usize) {
    fs::write(home.path("www").join(name), start.to_owned() + &" ".repeat(bytes - start.len())).unwrap();
}

/// Runs with too few rounds for a pass, which keeps it short. Returns what it printed.
fn tune(home: &Home, arguments: &str) -> String {
    let output = home.run(&format!("tune --out tuned --rounds 5 {arguments}"));
    assert!(matches!(output.status.code(), Some(3 | 4)), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn assert_says(text: &str, parts: &[&str]) {
    parts.iter().for_each(|part| assert!(text.contains(part), "no {part:?} in:\n{text}"));
}

#[test]
fn pages_with_objects_get_a_lease_and_the_one_that_outlasts_it_is_named() {
    let home = Home::new();
    let back_end = serve(&home);
    let page = "<link rel=stylesheet href='a.css?v=1'><script src=http://cdn.invalid/x.js></script>";
    for (name, bytes) in [("a.html", 1000), ("b.html", 9000), ("c.html", 60_000), ("huge.html", 300_000)] {
        put(&home, name, page, bytes);
    }
    put(&home, "a.css", "p { background: url(b.png) }", 20_000);
    put(&home, "b.png", "", 500);

    let text = tune(&home, &format!("--to {back_end} --root www --overrun-rate 25%"));
    let serve = format!("--to {back_end} --key alice.key --classes tuned/classes.toml\n");
    assert_says(
        &text,
        &["3 of 4 pages take one lease", "can name them: /huge.html.", "All 7 URLs", "cdn.invalid", &serve],
    );
    let classes = ClassSet::load(home.path("tuned/classes.toml")).unwrap();
    assert!(matches!(classes.classes[0].schedule, Schedule::Steady(class) if class.lease.is_some()));
    assert!(!classes.options_of(Name::DEFAULT).phases.is_empty());
    assert_says(
        &fs::read_to_string(home.path("tuned/report.html")).unwrap(),
        &["<td>/huge.html</td>", "15 captures of 3 labels"],
    );
}

#[test]
fn files_get_exchange_classes_and_a_second_run_keeps_the_users_settings() {
    let home = Home::new();
    let back_end = serve(&home);
    for (name, bytes) in [("a", 10), ("b", 900), ("c", 20_000), ("d", 21_000)] {
        put(&home, name, name, bytes);
    }
    // These two have one content, so they must not make a class of their own.
    put(&home, "e", "e", 9000);
    put(&home, "copy", "e", 9000);
    fs::write(
        home.path("urls.txt"),
        ["a", "b", "c?page=1", "d", "e", "copy", "gone"]
            .map(|path| format!("https://site/{path}\n"))
            .concat(),
    )
    .unwrap();
    let arguments = format!("--to {back_end} --urls urls.txt --min-size 2");
    let text = tune(&home, &arguments);
    assert_says(
        &text,
        &["6 of 6 files each hide among 2 or more", "/gone (status 404)", "--map tuned/site.map"],
    );

    let file = home.path("tuned/classes.toml");
    let edited = fs::read_to_string(&file)
        .unwrap()
        .replace("[class.default]\n", "[class.default]\nrequest_delay = '50ms' # mine\n");
    fs::write(&file, edited + "\n[path]\ncongestion = 'cubic'\n").unwrap();
    put(&home, "d", "d", 50_000);
    assert_says(
        &tune(&home, &arguments),
        &["Of another size: /d.", "Kept as you set them: default.request_delay."],
    );
    assert_says(
        &fs::read_to_string(&file).unwrap(),
        &["request_delay = '50ms' # mine", "congestion = 'cubic'"],
    );
    let map = Map::load(&home.path("tuned/site.map")).unwrap();
    let classes = ClassSet::load(&file).unwrap().classes;
    let slots = |name: Name| match classes.iter().find(|class| class.name == name).unwrap().schedule {
        Schedule::Exchange(class) => (class.cells, class.delay, class.spacing),
        Schedule::Steady(class) => panic!("{class:?}"),
    };
    assert!(
        slots(map.get(b"/d").unwrap()).0 * 1160 > 50_000 && map.get(b"/c?page=1").is_some(),
        "{classes:?}"
    );
    assert_eq!(slots(Name::DEFAULT), slots(map.get(b"/a").unwrap()));
}

#[test]
fn a_run_that_cannot_work_says_why_and_writes_nothing() {
    let home = Home::new();
    let back_end = serve(&home);
    fs::create_dir(home.path("other")).unwrap();
    fs::write(home.path("other/a.html"), "").unwrap();
    for (arguments, words) in [
        ("--root other --out tuned", "serves none of these URLs, such as /a.html (status 404)"),
        ("--root www --out tuned", "www has nothing to fetch"),
        ("--root other --out other/tuned", "would publish the report"),
        ("--har classes.toml --out tuned", "not a whole HAR file"),
        ("--root other --out .", "classes.toml is not from `pacer tune`"),
    ] {
        refuses(&home, &format!("tune --to {back_end} {arguments}"), words);
    }
    assert!(!home.path("tuned").exists());
}
