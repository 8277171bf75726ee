//! Whom a server admits.

use pacer_abi::{Key, ServerKey};

use crate::RevocationList;

/// A server's keys of both kinds. They are wiped when it is dropped.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Keyring {
    /// The keys that it shares with clients.
    pub keys: Vec<Key>,
    /// The name of the holder of each of those, or of none.
    pub names: Vec<String>,
    /// The keys whose credentials it admits.
    pub server_keys: Vec<ServerKey>,
    /// The credentials that it refuses.
    pub revoked: RevocationList,
}

impl Keyring {
    /// Admits the holders of these keys.
    pub fn shared(keys: &[Key]) -> Self {
        let mut keyring = Self::default();
        keyring.keys = keys.into();
        keyring
    }

    /// Admits the holders of this key's credentials.
    pub fn server(key: ServerKey) -> Self {
        let mut keyring = Self::default();
        keyring.server_keys.push(key);
        keyring
    }
}

impl Drop for Keyring {
    fn drop(&mut self) {
        self.keys
            .iter_mut()
            .chain(self.server_keys.iter_mut().map(|key| &mut key.secret))
            .for_each(Key::wipe);
    }
}
