//! The files of server keys, credentials and revocations.

mod script;

use std::path::Path;

use pacer_abi::{Claims, ClientName, Key, MAX_REVOCATIONS};
use pacer_config::RevocationList;
use pacer_config::key::KeyFile;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

/// Version 1 of each format. The digits were worked out apart from this code, by the rules in `docs/reference/keys.md`.
const SERVER_KEY: &str =
    "pacer-server-key-v1 0707070707070707070707070707070707070707070707070707070707070707";
const CREDENTIAL: &str = "pacer-credential-v1 Alice@example.com 2027-01-15T08:00:00Z 2027-02-14T08:00:00Z \
    dea97bb61f473ccc559ccd88d150f568b7c33bc6733bc299a6d34e7a3fffd920\
    968991dc7d6cb872dc233a5d445c5091e742b9374e05390d98f258493a3ef43eadd559ad";
const ISSUED: u64 = 1_800_000_000;

fn name(text: &str) -> ClientName {
    ClientName::new(text).unwrap()
}

fn key(text: &str) -> Result<KeyFile, String> {
    KeyFile::parse(Path::new("k"), text).map_err(|error| error.to_string())
}

fn revoked(text: &str) -> Result<RevocationList, String> {
    RevocationList::parse(Path::new("r"), text).map_err(|error| error.to_string())
}

#[test]
fn a_stored_server_key_issues_the_stored_credential() {
    let Ok(KeyFile::Server(server_key)) = key(SERVER_KEY) else { panic!("no server key") };
    assert_eq!(server_key.secret, Key([7; 32]));
    let claims = Claims { name: name("Alice@example.com"), issued: ISSUED, expires: ISSUED + 30 * 86_400 };
    let credential = KeyFile::Credential(pacer_credential::issue(&server_key, claims));
    assert_eq!(credential.to_text().lines().nth(1), Some(CREDENTIAL));
    let (front, back) = CREDENTIAL.split_at(150);
    for text in [CREDENTIAL.into(), format!("# note\n\n  {front}\n{back} # end\n\u{1a}")] {
        assert_eq!(key(&text), Ok(credential));
    }
    assert_eq!(pacer_credential::client_id(&claims.name), 0x598a_8840_8896_66b0);
}

#[test]
fn an_edited_credential_is_refused_without_being_quoted() {
    let cut = CREDENTIAL[..CREDENTIAL.len() - 2].to_owned();
    for text in [CREDENTIAL.replace("2027-02", "2037-02"), CREDENTIAL.replace("Alice", "alice"), cut] {
        assert_eq!(
            key(&text),
            Err("k:1: the credential is damaged, or was edited; get the file again".into())
        );
    }
    assert!(key(&format!("{CREDENTIAL}\n{CREDENTIAL}")).unwrap_err().starts_with("k:2: text after the key"));
    assert!(key(&CREDENTIAL.replace("-v1", "-v2")).unwrap_err().contains("upgrade it"));
}

#[test]
fn a_revocation_ignores_case_and_spares_what_is_issued_after_its_time() {
    let clean = revoked("alice\nbob 2027-01-15T08:00:00Z\n").unwrap();
    assert!(clean.covers(&name("ALICE"), u64::MAX - 1) && !clean.covers(&name("alice2"), 0));
    assert_eq!([ISSUED, ISSUED + 1].map(|issued| clean.covers(&name("bob"), issued)), [true, false]);
    for text in [
        "# pacer-revoked 1\n# left in May\nAlice # laptop\n\nbob\t2027-01-15t08:00:00z",
        "Name;Before\n\"alice\";\n\"bob\";\"2027-01-15T08:00:00Z\"",
        "bob,2027-01-15 08:00:00Z\nalice 2020-01-01T00:00:00Z\nalice\nbob 2020-01-01T00:00:00Z",
    ] {
        assert_eq!(revoked(text).as_ref(), Ok(&clean), "{text}");
    }
}

#[test]
fn a_doubtful_list_of_revocations_is_refused_with_its_line() {
    let too_many: String = (0..=MAX_REVOCATIONS).map(|number| format!("user{number}\n")).collect();
    for (text, error) in [
        ("carol\nalice, bob", "r:2: cannot read what follows `alice`"),
        ("name bob", "r:1: cannot read what follows `name`"),
        ("alice 2027-01-15", "r:1: cannot read what follows `alice`"),
        ("zoë", "r:1: \"zoë\" is no client's name"),
        ("# pacer-revoked 2", "r:1: this Pacer reads only `# pacer-revoked 1`"),
        (&too_many, "r:16385: more names than the limit of 16384"),
    ] {
        assert!(revoked(text).unwrap_err().starts_with(error), "{:?}", revoked(text).err());
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn any_text_is_read_or_refused(which in 0..3usize, at in any::<prop::sample::Index>(), cut in 0..4usize, text in ".{0,6}") {
        let mut file = [SERVER_KEY, CREDENTIAL, "alice\nbob 2027-01-15T08:00:00Z"][which].to_owned();
        let at = at.index(file.len());
        file.replace_range(at..file.len().min(at + cut), &text);
        script::parse(&file);
    }
}
