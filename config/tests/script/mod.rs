//! What must hold for any text in a key file or a list of revoked clients. A property test and the `keys` fuzz target
//! share it.

use std::path::Path;

use pacer_abi::Revocation;
use pacer_config::RevocationList;
use pacer_config::key::KeyFile;

pub(crate) fn parse(text: &str) {
    let path = Path::new("file");
    if let Ok(key) = KeyFile::parse(path, text) {
        assert_eq!(KeyFile::parse(path, &key.to_text()).ok(), Some(key));
    }
    if let Ok(list) = RevocationList::parse(path, text) {
        assert!(Revocation::is_list(&list.entries().collect::<Vec<_>>()));
    }
}
