//! The text of a key file: comments, and one line whose first word gives its kind and version.

use std::path::Path;

use pacer_abi::{Claims, ClientName, Credential, Key, ServerKey};

use crate::error::FileError;
use crate::text::is_blank;
use crate::units::{date, format_date};

const SHARED: &str = "pacer-key-";
const SERVER: &str = "pacer-server-key-";
const CREDENTIAL: &str = "pacer-credential-";
const VERSION: &str = "v1";
const NEVER: &str = "never";

/// What a key file holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum KeyFile {
    /// A key that one client shares with its server.
    Shared(Key),
    /// A server's own key.
    Server(ServerKey),
    /// A client's credential.
    Credential(Credential),
}

impl KeyFile {
    /// The file's contents.
    pub fn to_text(&self) -> String {
        let (comment, kind, fields) = match self {
            Self::Shared(key) => {
                ("A secret shared by one Pacer client and its server", SHARED, hex::encode(key.0))
            }
            Self::Server(key) => {
                ("A Pacer server's own key. Give it to no client", SERVER, hex::encode(key.secret.0))
            }
            Self::Credential(credential) => {
                let Credential { server, claims: Claims { name, issued, expires }, secret, .. } = *credential;
                let expires = if expires == Claims::NEVER { NEVER.into() } else { format_date(expires) };
                let digits = hex::encode([&server[..], &secret.0, &checksum(credential)].concat());
                let fields = format!("{name} {} {expires} {digits}", format_date(issued));
                (
                    "A Pacer client's secret credential: its name, when it was issued, and when it expires",
                    CREDENTIAL,
                    fields,
                )
            }
        };
        format!("# {comment}.\n{kind}{VERSION} {fields}\n")
    }

    /// Reads the contents of the file at `path`, which only names it in errors. No error quotes them.
    pub fn parse(path: &Path, text: &str) -> Result<Self, FileError> {
        const MAKE_ONE: &str =
            "get one from the server's operator, or make one with `pacer keygen --out FILE`";
        let lines =
            (1..).zip(text.lines()).map(|(number, line)| (number, line.split('#').next().unwrap_or(line)));
        let words = lines.flat_map(|(number, line)| line.split(is_blank).map(move |word| (number, word)));
        let words: Vec<_> = words.filter(|(_, word)| !word.is_empty()).collect();
        let Some((&(line, first), rest)) = words.split_first() else {
            return Err(FileError::new(path, None, format!("holds no key; {MAKE_ONE}")));
        };
        let fail = |message: &str| FileError::new(path, Some(line), message);
        let first = first.to_ascii_lowercase();
        let Some((kind, version)) =
            [SHARED, SERVER, CREDENTIAL].into_iter().find_map(|kind| Some((kind, first.strip_prefix(kind)?)))
        else {
            return Err(fail(&format!(
                "not a Pacer key, which starts with `{SHARED}{VERSION}`, nor a credential; {MAKE_ONE}"
            )));
        };
        if version != VERSION {
            return Err(fail(&format!(
                "this Pacer reads only `{kind}{VERSION}` keys; upgrade it, or {MAKE_ONE}"
            )));
        }
        let (key, used) = if kind == CREDENTIAL {
            credential(rest)
                .ok_or_else(|| fail("the credential is damaged, or was edited; get the file again"))?
        } else {
            let bytes = rest.first().and_then(|(_, digits)| hex::FromHex::from_hex(digits).ok());
            let key =
                Key(bytes.ok_or_else(|| fail("the key is not 64 hexadecimal digits; copy the file again"))?);
            (
                if kind == SHARED {
                    Self::Shared(key)
                } else {
                    Self::Server(pacer_credential::server_key(key))
                },
                1,
            )
        };
        match rest.get(used) {
            Some(&(line, _)) => Err(FileError::new(
                path,
                Some(line),
                "text after the key; keep each key in a file of its own",
            )),
            None => Ok(key),
        }
    }

    /// The error for a file of this kind, where another was needed.
    pub fn misplaced(&self, path: &Path, fix: &str) -> FileError {
        let kind = match self {
            Self::Shared(_) => "a shared key",
            Self::Server(_) => "a server's key",
            Self::Credential(_) => "a client's credential",
        };
        FileError::new(path, None, format!("is {kind}; {fix}"))
    }
}

/// A credential, and how many words it takes. Mail may have broken its digits over several lines.
fn credential(words: &[(usize, &str)]) -> Option<(KeyFile, usize)> {
    let [(_, name), (_, issued), (_, expires), rest @ ..] = words else { return None };
    let expires = if expires.eq_ignore_ascii_case(NEVER) { Claims::NEVER } else { date(expires)? };
    let claims = Claims { name: ClientName::new(name)?, issued: date(issued)?, expires };
    let (mut bytes, mut digits) = ([0; 32 + 32 + 4], String::new());
    let last = rest.iter().position(|(_, word)| {
        digits.push_str(word);
        digits.len() >= 2 * bytes.len()
    })?;
    hex::decode_to_slice(digits, &mut bytes).ok()?;
    let (&[server, secret], check) = bytes.as_chunks() else { return None };
    let credential = Credential { server, claims, secret: Key(secret), service: 0 };
    (check == checksum(&credential)).then_some((KeyFile::Credential(credential), 4 + last))
}

/// A server says nothing to a wrong credential, so damage is found here.
fn checksum(credential: &Credential) -> [u8; 4] {
    pacer_credential::digest(
        Credential { service: 0, ..*credential }.encode().map(u64::to_le_bytes).as_flattened(),
    )
}
