//! `pacer.h` against the Rust definitions. A C program builds each value by its field names, and prints its
//! words; they must be the words that Rust encodes.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::process::Command;

use pacer_abi::ioctl::{self, Dial, TunnelInfo};
use pacer_abi::{
    Claims, Class, ClassOptions, ClientName, Congestion, Credential, Denial, DialError, Ending, Entry,
    Exchange, Fault, Holder, Key, Leak, Ledger, Limit, MAX_CLASSES, MAX_KEYS, MAX_REVOCATIONS,
    MAX_SERVER_KEYS, Name, Phase, Phases, Policy, Refusal, Refusals, Rejection, Release, Revocation,
    Schedule, ServerKey, Steady, Traffic, Trouble, VERSION, uapi,
};
use pacer_core::report::{
    decode_counters, decode_failure, decode_notice, encode_counters, encode_failure, encode_notice,
};
use pacer_core::{Counters, Error, Notice, Overrun, Reason, Record, Step};

const ADDRESS: &str = "{ .ip = { [10] = 255, 255, 192, 0, 2, 1 }, .port = 7443 }";
const EXCHANGE: &str = "{ .name = { \"big\" }, .delay = 900, .spacing = 200, .cells = 3, .request_delay = 4, \
    .up_spacing = 500, .request_cells = 6, .greeting_delay = 7, .indicator_at = 8, \
    .leak_budget = 11, .calls = 12, .call_spacing = 13, \
    .flags = PACER_CLASS_ANCHORED | PACER_CLASS_EXTEND | PACER_CLASS_IMMEDIATE | PACER_CLASS_INDICATED | PACER_CLASS_NAMEABLE }";

fn big() -> Name {
    Name::new("big").unwrap()
}

fn tunnel() -> TunnelInfo {
    let schedule = Schedule::Exchange(Exchange {
        request_delay: 4,
        request_spacing: 500,
        request_cells: 6,
        greeting_delay: 7,
        release: Release::Immediate,
        indicator_at: Some(8),
        nameable: true,
        extend: Some(11),
        anchored: Some(pacer_abi::Calls { count: 12, spacing: 13 }),
        ..Exchange::new(900, 200, 3)
    });
    TunnelInfo {
        peer: "192.0.2.1:7443".parse().unwrap(),
        class: Class { name: big(), schedule },
        payload: 1184,
        key: 9,
    }
}

/// Values as C initialisers, each with its type and the words that it must have.
#[derive(Default)]
struct Cases(Vec<(&'static str, String, Vec<u64>)>);

impl Cases {
    fn add(&mut self, kind: &'static str, initialiser: &str, words: &[u64]) {
        self.0.push((kind, initialiser.into(), words.to_vec()));
    }

    fn constant(&mut self, name: &str, value: impl Into<u64>) {
        self.add("__u64", &format!("PACER_{name}"), &[value.into()]);
    }

    /// The cases on which the header disagrees.
    fn mismatches(&self, label: &str) -> Vec<String> {
        let mut source = String::from(
            "#include <stddef.h>\n#include <stdio.h>\n#include <string.h>\n#include \"pacer.h\"\nint main(void) {\n",
        );
        for (kind, initialiser, _) in &self.0 {
            writeln!(
                source,
                "{{ static const {kind} value = {initialiser}; unsigned long long words[sizeof value / 8]; \
                 _Static_assert(sizeof value % 8 == 0, \"whole words\"); memcpy(words, &value, sizeof value); \
                 for (size_t i = 0; i < sizeof value / 8; i++) {{ printf(\"%llu \", words[i]); }} puts(\"\"); }}"
            )
            .unwrap();
        }
        let program = format!("{}/header-{label}", env!("CARGO_TARGET_TMPDIR"));
        std::fs::write(format!("{program}.c"), source + "}\n").unwrap();
        let include = concat!(env!("CARGO_MANIFEST_DIR"), "/../include");
        let flags = ["-Wall", "-Werror", "-I", include, "-o", &program, &format!("{program}.c")];
        assert!(Command::new("cc").args(flags).status().expect("a C compiler named cc").success());

        let output = String::from_utf8(Command::new(program).output().unwrap().stdout).unwrap();
        assert_eq!(output.lines().count(), self.0.len());
        let differs = |((_, initialiser, words), line): (&(_, String, Vec<u64>), &str)| {
            let got: Vec<u64> = line.split_whitespace().map(|word| word.parse().unwrap()).collect();
            (got != *words).then(|| format!("{initialiser}: C has {got:?}, Rust {words:?}"))
        };
        self.0.iter().zip(output.lines()).filter_map(differs).collect()
    }
}

/// `PascalCase` as `snake_case`.
fn snake_case(name: &str) -> String {
    let mut out = String::new();
    for (at, letter) in name.char_indices() {
        out.extend((at > 0 && letter.is_uppercase()).then_some('_'));
        out.push(letter.to_ascii_lowercase());
    }
    out
}

/// Every constant that the header must have, without its `PACER_`.
fn rust_constants() -> BTreeMap<String, u64> {
    let limits = [
        ("MAX_CLASSES", MAX_CLASSES as u64),
        ("MAX_KEYS", MAX_KEYS as u64),
        ("MAX_SERVER_KEYS", MAX_SERVER_KEYS as u64),
        ("MAX_REVOCATIONS", MAX_REVOCATIONS as u64),
    ];
    let numbers = [("ABI_VERSION", VERSION), ("IOC_TYPE", uapi::IOC_TYPE), ("MAGIC", uapi::LEGACY_TYPE)];
    let ioctls = uapi::IOCTLS.iter().flat_map(|&(name, number, legacy)| {
        [Some((name, number)), name.strip_prefix("IOC_").zip(legacy)].into_iter().flatten()
    });
    let numbers = numbers.into_iter().chain(ioctls).map(|(name, number)| (name, number.into()));
    let all = uapi::CODES.iter().copied().chain(limits).chain(numbers);
    all.map(|(name, value)| (name.into(), value)).collect()
}

fn constants(cases: &mut Cases) {
    for (name, value) in rust_constants() {
        cases.constant(&name, value);
    }
    macro_rules! released {
        ($($name:ident)+) => {
            $(cases.constant(stringify!($name), ioctl::$name.0);)+
        };
    }
    released!(INFO CONFIGURE LISTEN ACCEPT DIAL CONNECT SHUTDOWN ABORT DRAIN INDICATE TUNNEL FAILURE COUNTERS NOTICE
        TRACE READ_TRACE);
}

/// Each variant of the enums that are reported as numbers has a constant.
fn variants(cases: &mut Cases) {
    macro_rules! coded {
        ($($prefix:literal $name:ident)+) => {$(
            for variant in (0..64).filter_map($name::from_code) {
                let name = snake_case(&format!("{variant:?}")).to_uppercase();
                cases.constant(&format!("{}_{name}", $prefix), variant as u64);
            }
        )+};
    }
    coded!("RESET" Reason "ENDED" Ending "FAULT" Fault "UNREACHABLE" DialError "REJECTED" Rejection "STEP" Step
        "CONGESTION" Congestion "DENIED" Denial);
    for leak in Leak::ALL {
        cases.constant(&format!("LEAK_{}", leak.name().to_uppercase()), leak as u64);
    }
    for &limit in Limit::ALL {
        cases.constant(&format!("LIMIT_{}", limit.name().to_uppercase()), limit as u64);
    }
}

fn layouts(cases: &mut Cases) {
    for &(name, size, fields) in uapi::LAYOUTS {
        let name = format!("struct pacer_{}", snake_case(name));
        cases.add("__u64", &format!("sizeof({name})"), &[size as u64]);
        for &(field, offset, size) in fields.iter().filter(|(field, ..)| *field != "reserved") {
            cases.add("__u64", &format!("offsetof({name}, {field})"), &[offset as u64]);
            cases.add("__u64", &format!("sizeof((({name} *)0)->{field})"), &[size as u64]);
        }
    }
}

fn arguments(cases: &mut Cases) {
    let lease = Steady { spacing: 100, up_spacing: 200, lease: Some(3_000_000), linger: 5 };
    let steady = "{ .name = { \"big\" }, .flags = PACER_CLASS_STEADY | PACER_CLASS_LEASED, .spacing = 100, \
                  .up_spacing = 200, .lease = 3000000, .linger = 5 }";
    cases.add(
        "struct pacer_class",
        steady,
        &Class { name: big(), schedule: Schedule::Steady(lease) }.encode(),
    );
    cases.add(
        "struct pacer_info",
        "{ .abi_version = 1, .flags = 2, .payload = 3, .polls = 4 }",
        &[1, 2, 3, 4],
    );
    let configuration = "{ .classes = 1, .class_count = 2, .keys = 3, .key_count = 4 }";
    cases.add("struct pacer_configuration", configuration, &[1, 2, 3, 4]);
    cases.add("struct pacer_records", "{ .records = 1, .count = 2 }", &[1, 2]);

    let dial =
        Dial { server: tunnel().peer, key: Key(std::array::from_fn(|at| u8::from(at == 9))), class: big() };
    assert_eq!(Dial::decode(dial.encode()), Some(dial));
    let text = format!("{{ .server = {ADDRESS}, .key = {{ {{ [9] = 1 }} }}, .class_name = {{ \"big\" }} }}");
    cases.add("struct pacer_dial", &text, &dial.encode());

    let record = Record { time: 5, flow: 6, step: Step::Write, value: 7 };
    assert_eq!(Record::decode(record.encode()), Some(record));
    cases.add(
        "struct pacer_record",
        "{ .time = 5, .flow = 6, .step = PACER_STEP_WRITE, .value = 7 }",
        &record.encode(),
    );
}

fn reports(cases: &mut Cases) {
    for (failure, fields) in [
        (Error::Reset(Reason::Overrun), "RESET, .code = PACER_RESET_OVERRUN"),
        (Error::TunnelEnded(Ending::Silence), "TUNNEL_ENDED, .code = PACER_ENDED_SILENCE"),
        (
            Error::Detached(Trouble::CutOff(Fault::Overflow)),
            "DETACHED, .code = PACER_DETACHED_CUT_OFF, .detail = PACER_FAULT_OVERFLOW",
        ),
        (Error::Unreachable(DialError::Full), "UNREACHABLE, .code = PACER_UNREACHABLE_FULL"),
    ] {
        let words = encode_failure(Some(failure));
        assert_eq!(decode_failure(words), Some(failure));
        cases.add("struct pacer_failure", &format!("{{ .kind = PACER_FAILURE_{fields} }}"), &words);
    }

    let up = format!(
        "TUNNEL_UP, .tunnel = {{ .peer = {ADDRESS}, .traffic_class = {EXCHANGE}, .payload = 1184, .key = 9 }}"
    );
    let too_large = Overrun::TooLarge { at_least: 8, capacity: 7 };
    for (notice, fields) in [
        (Notice::Attached, "ATTACHED"),
        (Notice::Detached(Trouble::Restarted), "DETACHED, .code = PACER_DETACHED_RESTARTED"),
        (Notice::TunnelUp(tunnel()), &up),
        (
            Notice::Overrun { class: big(), kind: too_large },
            "TOO_LARGE, .first = 8, .second = 7, .class_name = { \"big\" }",
        ),
        (
            Notice::Overrun { class: big(), kind: Overrun::Late { by: 5 } },
            "LATE, .first = 5, .class_name = { \"big\" }",
        ),
        (Notice::LateIndicator { class: big() }, "LATE_INDICATOR, .class_name = { \"big\" }"),
        (Notice::Rejected(Rejection::Spacing), "REJECTED, .code = PACER_REJECTED_SPACING"),
    ] {
        assert_eq!(decode_notice(encode_notice(&notice)), Some(notice));
        cases.add(
            "struct pacer_notice",
            &format!("{{ .kind = PACER_NOTICE_{fields} }}"),
            &encode_notice(&notice),
        );
    }
    let down = Notice::TunnelDown { peer: tunnel().peer, reason: Ending::Revoked };
    assert_eq!(decode_notice(encode_notice(&down)), Some(down));
    cases.constant("NOTICE_TUNNEL_DOWN", encode_notice(&down)[0]);

    // Each counter has its own value, and `Debug` supplies the names of the fields.
    let (traffic, counters, _): (Traffic, Counters, _) =
        decode_counters(std::array::from_fn(|at| at as u64 + 1));
    let fields = |debug: String| debug.split(['{', '}']).nth(1).unwrap().replace(": ", "=").replace(' ', ".");
    let fields = [fields(format!("{traffic:?}")), fields(format!("{counters:?}"))]
        .map(|text| text.trim_end_matches('.').to_owned());
    let mut ledger = Ledger::default();
    ledger.add(Leak::Reset, Entry { count: 70, bits: 80 });
    let words = encode_counters(traffic, counters, &ledger);
    assert_eq!(decode_counters(words), (traffic, counters, ledger));
    let text =
        format!("{{ {}, .ledger[PACER_LEAK_RESET] = {{ .count = 70, .bits = 80 }} }}", fields.join(","));
    cases.add("struct pacer_counters", &text, &words);
}

fn shares(cases: &mut Cases) {
    let mut policy = Policy::DEFAULT;
    (policy.per_response, policy.per_cell, policy.keys_per_client, policy.draining) = (1, 2, 3, true);
    (policy.flows, policy.lanes, policy.tunnels, policy.memory) = (Some(4), Some(5), Some(6), Some(7));
    assert_eq!(Policy::decode(policy.encode()), Some(policy));
    let text = "{ .per_response = 1, .per_cell = 2, .keys_per_client = 3, .flows = 4, .lanes = 5, .tunnels = 6, \
                .memory = 7, .draining = 1 }";
    cases.add("struct pacer_policy", text, &policy.encode());

    let mut refusals = Refusals::default();
    refusals.add(Limit::Lanes, Refusal { count: 8, peer: tunnel().peer, holder: Some(Holder::Key(9)) });
    assert_eq!(Refusals::decode(refusals.encode()), refusals);
    let text = format!(
        "{{ .limit[PACER_LIMIT_LANES] = {{ .count = 8, .holder = {{ PACER_HOLDER_KEY, 9 }}, .peer = {ADDRESS} }} }}"
    );
    cases.add("struct pacer_refusals", &text, &refusals.encode());
}

fn options(cases: &mut Cases) {
    let phases = |cells| Phases::new([100, 200].map(|spacing| Phase { cells, spacing })).unwrap();
    let mut options = ClassOptions::NONE;
    (options.cell_size, options.poll, options.phases, options.up_phases) =
        (Some(1), Some(2), phases(3), phases(4));
    let text = "{ .cell_size = 1, .poll = 2, .phases = { { .cells = 3, .spacing = 100 }, { 3, 200 } }, \
                .up_phases = { { 4, 100 }, { 4, 200 } } }";
    cases.add("struct pacer_class_options", text, &options.encode());
}

fn credentials(cases: &mut Cases) {
    let first = |byte| std::array::from_fn(|at| if at == 0 { byte } else { 0 });
    let (name, secret) = (ClientName::new("a@b").unwrap(), Key(first(2)));
    let credential =
        Credential { server: first(1), claims: Claims { name, issued: 3, expires: 4 }, secret, service: 5 };
    let text =
        "{ .server = { 1 }, .name = \"a@b\", .issued = 3, .expires = 4, .secret = { { 2 } }, .service = 5 }";
    cases.add("struct pacer_credential", text, &credential.encode());
    let text = "{ .secret = { { 2 } }, .public_key = { 6 } }";
    cases.add("struct pacer_server_key", text, &ServerKey { secret, public: first(6) }.encode());
    cases.add(
        "struct pacer_revocation",
        "{ .client = 7, .before = 8 }",
        &Revocation { client: 7, before: 8 }.encode(),
    );
    let text = "{ .kind = PACER_HOLDER_CREDENTIAL, .number = 9, .name = \"a@b\" }";
    cases.add("struct pacer_holder", text, &Holder::encode(Some(Holder::Credential { name, service: 9 })));
}

#[test]
fn the_c_header_agrees_with_rust() {
    let mut cases = Cases::default();
    [constants, variants, layouts, arguments, reports, shares, options, credentials]
        .iter()
        .for_each(|add| add(&mut cases));
    assert_eq!(cases.mismatches("all"), Vec::<String>::new());
}

#[test]
fn rust_has_every_constant_and_struct_of_the_c_header() {
    let declared = |prefix: &str| -> BTreeSet<String> {
        let lines = include_str!("../../include/pacer.h").lines();
        lines.filter_map(|line| Some(line.strip_prefix(prefix)?.split_once(' ')?.0.into())).collect()
    };
    assert_eq!(declared("#define PACER_"), rust_constants().into_keys().collect());
    assert_eq!(declared("struct pacer_"), uapi::LAYOUTS.iter().map(|(name, ..)| snake_case(name)).collect());
}

#[test]
fn a_field_in_the_wrong_place_is_noticed() {
    let mut cases = Cases::default();
    cases.add("struct pacer_records", "{ .records = 1, .count = 2 }", &[2, 1]);
    assert_eq!(cases.mismatches("control").len(), 1);
}
