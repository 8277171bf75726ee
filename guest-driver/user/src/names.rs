//! What a listener calls its clients.

use pacer_abi::Holder;

/// The client of a flow or a tunnel.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Caller {
    /// The name in its credential, or else what the [`Keyring`](crate::Keyring) calls its key, which may hold any
    /// character. A key without a name has its index.
    pub name: String,
    /// What it dialled with.
    pub holder: Holder,
}

/// The name of each shared key in force. It changes under the same lock as the keys do.
#[derive(Default)]
pub(crate) struct Names(pub(crate) Vec<String>);

impl Names {
    pub(crate) fn caller(&self, holder: Holder) -> Caller {
        let name = match holder {
            Holder::Key(index) => {
                self.0.get(index as usize).cloned().unwrap_or_else(|| format!("key {index}"))
            }
            Holder::Credential { name, .. } => name.to_string(),
        };
        Caller { name, holder }
    }

    /// A client's name, as the log may show it.
    pub(crate) fn printable(&self, holder: Holder) -> String {
        self.caller(holder).name.escape_debug().to_string()
    }
}
