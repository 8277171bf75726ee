//! Key files and classes files, as people write and miswrite them.

use std::fs;

use pacer_abi::{Calls, Class, Exchange, Key, MICROS, MILLIS, Name, Release, SECONDS, Schedule, Steady};
use pacer_config::{ClassSet, Config, ShaperConfig, classes_toml, key, load_classes};
use tempfile::{NamedTempFile, TempDir};

const PLAIN: &str = "[class.default]\ndelay = \"10ms\"\nspacing = \"200us\"\ncells = 400\n";

fn file(bytes: impl AsRef<[u8]>) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    file
}

fn schedules(text: &str) -> Vec<Schedule> {
    Config::parse(text, "c.toml").unwrap().classes.iter().map(|class| class.schedule).collect()
}

/// The same text as different editors save it.
fn savings(text: &str) -> Vec<Vec<u8>> {
    let marked = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    vec![
        text.trim_end().into(),
        text.replace('\n', "\r").into(),
        text.replace('\n', "  \n\n").into(),
        marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        marked.into(),
    ]
}

#[test]
fn every_class_setting_is_read_and_classes_keep_their_order() {
    let text = r#"
        version = 1
        [class.web]
        delay = "10ms"
        spacing = "200us"
        cells = 1_000
        request_delay = "1.5ms"
        request_spacing = "300 µs"
        request_cells = 8
        greeting_delay = "1s"
        release = "immediate"
        overrun = "reset"
        indicator_at = "4ms"
        nameable = true

        [class.browse]
        steady = true
        spacing = "500us"
        up_spacing = "10ms"
        lease = "2s"

        [class.link]
        steady = true
        spacing = "1ms"
    "#;
    let web = Exchange {
        delay: 10 * MILLIS,
        spacing: 200 * MICROS,
        cells: 1000,
        request_delay: 1500 * MICROS,
        request_spacing: 300 * MICROS,
        request_cells: 8,
        greeting_delay: SECONDS,
        release: Release::Immediate,
        indicator_at: Some(4 * MILLIS),
        nameable: true,
        extend: None,
        anchored: None,
    };
    let browse =
        Steady { spacing: 500 * MICROS, up_spacing: 10 * MILLIS, lease: Some(2 * SECONDS), linger: 0 };
    let link = Steady::new(MILLIS, MILLIS);
    assert_eq!(schedules(text), [Schedule::Exchange(web), Schedule::Steady(browse), Schedule::Steady(link)]);
}

#[test]
fn encodings_line_ends_and_letter_case_do_not_matter() {
    let expected = Schedule::Exchange(Exchange::new(10 * MILLIS, 200 * MICROS, 400));
    for bytes in savings(PLAIN) {
        assert_eq!(Config::load(file(bytes)).unwrap().classes[0].schedule, expected);
    }
    assert_eq!(schedules(&(PLAIN.to_uppercase() + "Request-Cells = 4\nRelease = 'End'")), [expected]);
}

#[test]
fn the_shaper_table_overrides_each_end_s_defaults() {
    let table = "[shaper]\nepoch = \"500us\"\ncore = 0\noffload = false\ncells = 1000\n";
    let server = Config::parse(&format!("{table}{PLAIN}"), "c.toml").unwrap().shaper;
    let client = ShaperConfig::load_client(file(table)).unwrap();
    for ShaperConfig { settings, cells, .. } in [&server, &client] {
        assert_eq!((settings.engine.epoch, settings.core, settings.offload), (500 * MICROS, Some(0), false));
        assert_eq!(*cells, 1000);
    }
    assert!(server.settings.spin && !client.settings.spin);
}

#[test]
fn cores_are_listed_as_taskset_lists_them() {
    let cores = |lines: &str| {
        let config =
            Config::parse(&format!("[shaper]\n{lines}\n{PLAIN}"), "c.toml").map_err(|e| e.to_string());
        config.map(|Config { shaper, .. }| shaper.options.cores(&shaper.settings))
    };
    assert_eq!(cores("cores = '3'"), Ok(vec![3]));
    assert_eq!(cores("cores = '7, 2-4'"), Ok(vec![7, 2, 3, 4]));
    for bad in [
        "''",
        "'1,1'",
        "'3-2'",
        "'0-16'",
        "'1024'",
        "'1,'",
        "'0-99999999999'",
        "2",
        "[2, 3]",
        "'last 0'",
        "'last 17'",
    ] {
        let error = cores(&format!("cores = {bad}")).unwrap_err();
        assert!(error.starts_with("c.toml:2: `cores` must be up to 16 different processors"), "{error}");
    }
    assert!(cores("core = 1\ncores = '1,2'").unwrap_err().contains("remove `core`"));
    assert_eq!(cores("core = 'Any'"), Ok(vec![]));
    assert!(cores("core = 'all'").unwrap_err().contains(r#"or "any""#));

    let allowed = pacer_hosted::allowed_cores();
    for count in 1..=16 {
        match (cores(&format!("cores = 'Last {count}'")), allowed.len().checked_sub(count)) {
            (read, Some(spare)) => assert_eq!(read.unwrap(), allowed[spare..]),
            (read, None) => assert!(read.unwrap_err().starts_with("c.toml:2: `cores` asks for")),
        }
    }
}

#[test]
fn xdp_names_an_interface_and_only_for_a_server() {
    let text = |value: &str| format!("[shaper]\nxdp = {value}\n{PLAIN}");
    let xdp = |value| Config::parse(&text(value), "c.toml").map(|config| config.shaper.options.xdp);
    assert_eq!(xdp("' enP1s1.20 '").unwrap().as_deref(), Some("enP1s1.20"));
    for bad in ["''", "true", "'eth0:1'", "'a b'", "'../eth0'", "'sixteen-letters0'"] {
        let error = xdp(bad).unwrap_err().to_string();
        assert!(error.starts_with("c.toml:2: `xdp` must be the name of a network interface"), "{error}");
    }
    assert!(xdp("'eth1'\nlaunch_time = true").unwrap_err().to_string().contains("remove `launch_time`"));
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text("'eth1'")).unwrap();
    assert!(ShaperConfig::load_client(&file).unwrap_err().to_string().contains("`xdp` is for a server"));
}

#[test]
fn mistakes_name_the_file_the_line_and_the_fix() {
    let with = |line: &str| format!("{PLAIN}{line}\n");
    let cases = [
        (String::new(), "c.toml: defines no class"),
        (PLAIN.replace("spacing", "spaceing"), "c.toml:3: unknown setting `spaceing`"),
        (PLAIN.replace("cells", "cell"), "did you mean `cells`?"),
        (PLAIN.replace("class.", "classes."), "c.toml:1: unknown setting `classes`"),
        (
            PLAIN.replace("cells = 400", ""),
            "c.toml:1: class `default` is incomplete; add a line such as `cells",
        ),
        (PLAIN.replace("\"10ms\"", "10"), "c.toml:2: `delay` must be a time with its unit"),
        (PLAIN.replace("\"10ms\"", "\"10\""), "c.toml:2: `delay` must be a time with its unit"),
        (PLAIN.replace("10ms", "-1ms"), "c.toml:2: `delay` must be a time"),
        (PLAIN.replace("10ms", "1,5ms"), "c.toml:2: `delay` must be a time"),
        (PLAIN.replace("10ms", "9999999years"), "c.toml:2: `delay` must be a time"),
        (PLAIN.replace("\"200us\"", "200us"), "c.toml:3: not valid TOML"),
        (PLAIN.replace("200us", "0s"), "c.toml:1: class `default`: spacing must be from"),
        (PLAIN.replace("400", "0"), "c.toml:4: `cells` must be a whole number from 1"),
        (PLAIN.replace("400", "4.5"), "c.toml:4: `cells` must be a whole number"),
        (PLAIN.replace("default", "\"a b\""), "c.toml:1: \"a b\" cannot name a class"),
        (with("Cells = 5"), "c.toml:5: `cells` is set twice"),
        (with("lease = \"1s\""), "does not have `steady = true`"),
        (with("steady = true"), "c.toml:2: unknown setting `delay` in the steady class"),
        (with("release = \"soon\""), "c.toml:5: `release` must be \"end\" or \"immediate\""),
        (with("overrun = \"extend\""), "add a line such as `leak_budget = 10000`"),
        (with("leak_budget = 9"), "c.toml:5: `leak_budget` needs overrun"),
        (with("indicator_at = \"11ms\""), "indicator_at must be at most delay"),
        (with(&PLAIN.replace("class", "Class")), "c.toml:5: class `default` is defined twice"),
        (with("[shaper]\ncell_size = 500"), "c.toml:6: `cell_size` must be a whole number from 1232 to 8972"),
        (with("[shaper]\ndepth = 100"), "c.toml:5: [shaper]:"),
        (with("[shaper]\nepoch = \"0s\""), "c.toml:5: [shaper]:"),
        (
            (0..4097).map(|n| PLAIN.replace("default", &format!("c{n}"))).collect(),
            ":16385: more than the limit",
        ),
        (format!("version = 2\n{PLAIN}"), "c.toml:1: this Pacer reads version 1"),
    ];
    for (text, words) in cases {
        let message = Config::parse(&text, "c.toml").unwrap_err().to_string();
        assert!(message.contains(words), "{message:?} lacks {words:?}");
    }
}

#[test]
fn a_saved_key_reads_back_however_it_was_copied() {
    let directory = TempDir::new().unwrap();
    let path = directory.path().join("k");
    let key = Key(std::array::from_fn(|index| 0xe0 | u8::try_from(index).unwrap()));
    key::save(&path, &key).unwrap();
    let text = fs::read_to_string(&path).unwrap();
    assert!(text.contains("\npacer-key-v1 e0e1e2"));
    for bytes in savings(&text).into_iter().chain([text.to_uppercase().into()]) {
        assert_eq!(key::load(file(bytes)).unwrap(), key);
    }
    assert_ne!(key::generate().unwrap(), key::generate().unwrap());
}

#[test]
fn a_bad_key_file_is_explained_without_being_quoted() {
    let digits = "5ec2e7".repeat(11);
    let good = format!("pacer-key-v1 {}\n", &digits[..64]);
    let cases = [
        ("# nothing\n".to_owned(), "holds no key"),
        (digits.clone(), ":1: not a Pacer key"),
        (good.replace("v1", "v2"), ":1: this Pacer reads only"),
        (format!("\npacer-key-v1 {digits}"), ":2: the key is not 64 hexadecimal digits"),
        (good.repeat(2), ":2: text after the key"),
        (good.repeat(20_000), "longer than the limit"),
    ];
    for (text, words) in cases {
        let message = key::load(file(text)).unwrap_err().to_string();
        assert!(message.contains(words) && !message.contains("5ec2e7"), "{message}");
    }
}

#[test]
fn what_is_written_is_read_back() {
    let exchange = Exchange {
        request_cells: 2,
        request_spacing: 1500,
        request_delay: 0,
        greeting_delay: 2 * SECONDS,
        release: Release::Immediate,
        indicator_at: Some(MILLIS),
        anchored: Some(Calls { count: 2, spacing: MILLIS }),
        nameable: true,
        extend: Some(500),
        ..Exchange::new(10 * MILLIS, 200 * MICROS, 7)
    };
    let steady = Steady { spacing: MILLIS, up_spacing: 2 * MILLIS, lease: Some(SECONDS), linger: MILLIS };
    let classes = [("a.b", Schedule::Exchange(exchange)), ("c", Schedule::Steady(steady))]
        .map(|(name, schedule)| Class { name: Name::new(name).unwrap(), schedule });
    let file = file(classes_toml(&classes));
    assert_eq!(Config::load(&file).unwrap().classes, classes);
    assert_eq!(load_classes(&file).unwrap(), classes);
}

#[test]
fn the_queue_and_the_shares_are_read_and_checked() {
    let parse = |tables: &str| {
        let text = format!("[class.default]\nsteady = true\nspacing = '1ms'\n{tables}");
        ClassSet::parse(&text, "c.toml").map(|set| set.policy)
    };
    let policy = parse("[Queue]\nper-response = '2ms'\n[client]\nlanes = 7\nmemory = '64m'\n").unwrap();
    assert_eq!((policy.per_response, policy.per_cell), (2_000_000, 16_000));
    assert_eq!((policy.lanes, policy.memory, policy.flows), (Some(7), Some(64 << 20), None));
    for (tables, words) in [
        ("[queue]\nper_cell = '1s'", "c.toml:5: `per_cell` must be at most 10ms"),
        ("[client]\nflows = 0", "c.toml:5: `flows` must be a whole number from 1"),
        ("[client]\nmemory = 64", "c.toml:5: `memory` must be a size"),
        ("[client]\nlane = 1", "did you mean `lanes`?"),
    ] {
        let message = parse(tables).unwrap_err().to_string();
        assert!(message.contains(words), "{message}");
    }
}

const PHASED: &str = "[class.chat]\nsteady = true\nspacing = \"20ms\"\nup_spacing = \"80ms\"\nlease = \"15s\"\n\
    phases = [{ cells = 250, spacing = \"8ms\" }, { cells = 200, spacing = \"14ms\" }]\n\
    up_phases = [{ cells = 80, spacing = \"3ms\" }]\npoll = \"250ms\"\ncell_size = 480\n\n\
    [class.page]\ndelay = \"10ms\"\nspacing = \"1ms\"\ncells = 9\n\
    phases = [{ cells = 2, spacing = \"5ms\" }]\nrequest_phases = [{ cells = 1, spacing = \"100us\" }]\n";

#[test]
fn options_are_written_as_they_were_read() {
    assert_eq!(ClassSet::parse(PHASED, "c.toml").unwrap().classes_toml(), PHASED);
    let as_tables = "[class.a]\nsteady = true\nspacing = '9ms'\nlease = '1s'\n[[class.a.Phases]]\nCells = 3\nspacing = '1ms'\n";
    let text = ClassSet::parse(as_tables, "c.toml").unwrap().classes_toml();
    assert!(text.ends_with("phases = [{ cells = 3, spacing = \"1ms\" }]\n"), "{text}");
}

#[test]
fn a_program_that_knows_no_options_gets_classes_that_carry_as_much() {
    let [Schedule::Steady(chat), Schedule::Exchange(page)] = schedules(PHASED)[..] else { panic!() };
    assert_eq!((chat.spacing, chat.up_spacing), (8 * MILLIS, 3 * MILLIS));
    assert_eq!((page.spacing, page.request_spacing, page.cells), (5 * MILLIS, MILLIS, 9));
}

#[test]
fn options_that_do_not_suit_their_class_are_refused() {
    let (steady, phase) = ("[class.a]\nsteady = true\nspacing = '1ms'\n", "{ cells = 1, spacing = '1ms' },");
    let named = "delay = '1s'\nspacing = '1ms'\ncells = 1\nindicator_at = '1ms'\nnameable = true\n";
    for (text, words) in [
        (format!("{steady}phases = [{phase}]"), "c.toml:1: class `a`: phases need a lease"),
        (format!("{steady}poll = '1s'"), "poll needs a lease"),
        (format!("{steady}lease = '1s'\npoll = '2s'"), "poll must be from 10 ms to the length of the lease"),
        (format!("{steady}cell_size = 300"), "c.toml:4: `cell_size` must be a whole number from 304 to 1232"),
        (format!("{steady}phases = [{}]", phase.repeat(5)), "c.toml:4: `phases`: there may be at most 4"),
        (format!("{steady}phases = [{{ cells = 1 }}]"), "`phases` must be a list such as"),
        (format!("{steady}phases = '1ms'"), "`phases` must be a list such as"),
        (format!("{steady}phases = [{{ cell = 1 }}]"), "in a phase; did you mean `cells`?"),
        (
            format!("{steady}lease = '1s'\nphases = [{{ cells = 1, spacing = '2s' }}]"),
            "no longer than the lease",
        ),
        (format!("[class.a]\n{named}poll = '1s'"), "unknown setting `poll`"),
        (format!("[class.a]\n{named}[class.b]\n{named}cell_size = 400"), "give both the same `cell_size`"),
    ] {
        let message = ClassSet::parse(&text, "c.toml").unwrap_err().to_string();
        assert!(message.contains(words), "{message}");
    }
}
