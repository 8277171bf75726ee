//! A guest with credentials, behind a shaper of version 1.

use std::sync::atomic::AtomicU64;

use pacer_abi::{
    Claims, ClientName, Command, Credential, Denial, DialError, Geometry, Key, Name, Revocation, ServerKey,
    ShaperEnd,
};
use pacer_core::{Configuration, Error, Guest, Limits, Storage};

struct Heap;

impl Storage for Heap {
    type Table<T> = Box<[T]>;

    fn table<T: Default>(&self, len: usize) -> Option<Box<[T]>> {
        Some((0..len).map(|_| T::default()).collect())
    }
}

#[test]
fn it_is_sent_nothing_that_it_cannot_read_and_the_caller_is_told() {
    let region = Heap.table::<AtomicU64>(1 << 17).unwrap();
    let mut shaper = ShaperEnd::format(&*region, Geometry::fitting(region.len(), 1184).unwrap(), 1).unwrap();
    let mut guest = Guest::new(&*region, Heap, Limits::default()).unwrap();
    let (key, revocations) = (Key([7; 32]), [Revocation { client: 1, before: 1 }]);
    let server_keys = [ServerKey::default()];
    guest
        .configure_with(&Configuration {
            keys: &[key],
            server_keys: &server_keys,
            revocations: &revocations,
            ..Configuration::default()
        })
        .unwrap();
    let claims = Claims { name: ClientName::new("alice").unwrap(), issued: 0, expires: 1 };
    let credential = Credential { server: [0; 32], claims, secret: key, service: 0 };
    let dial = guest.dial(([192, 0, 2, 1], 7443).into(), credential, Name::DEFAULT).unwrap();
    let flow = guest.connect(dial, 0).unwrap();
    guest.poll(0);
    assert!(shaper.poll_attach());
    guest.poll(1);

    assert!(std::iter::from_fn(|| shaper.poll_command()).eq([Command::Key(key), Command::Commit]));
    assert_eq!(
        (shaper.fault(), guest.has_old_shaper(), guest.denial(dial)),
        (None, true, Some(Denial::OldShaper))
    );
    let error = Error::Unreachable(DialError::Forbidden);
    assert_eq!((guest.failure(flow), guest.connect(dial, 2)), (Some(error), Err(error)));
}
