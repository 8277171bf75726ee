//! The numbers of the ioctls, and the conversions of their arguments.

use pacer_abi::uapi::{self, Plain};
use pacer_abi::{Class, Exchange, Key, Name, Schedule, ioctl};

#[test]
fn each_released_number_leads_to_its_present_one_and_no_other_does() {
    assert_eq!(uapi::IOCTLS.iter().filter(|(.., legacy)| legacy.is_some()).count(), 16);
    for &(name, number, legacy) in uapi::IOCTLS {
        assert_eq!(number.to_le_bytes()[1], 0xb9, "{name}");
        assert_eq!(uapi::from_legacy(number), number, "{name}");
        let with_old_type = number & !0xff00 | 0xce00;
        assert_eq!(legacy.unwrap_or(with_old_type), with_old_type, "{name}");
        assert_eq!(uapi::from_legacy(with_old_type) == number, legacy.is_some(), "{name}");
    }
}

#[test]
fn values_arrive_in_the_fields_that_are_named_for_them() {
    let name = Name::new("big").unwrap();
    let exchange = Exchange { request_cells: 6, ..Exchange::new(900, 200, 3) };
    let class = Class { name, schedule: Schedule::Exchange(exchange) };
    let argument = uapi::Class::from(class);
    assert!(argument.name.text.starts_with(b"big\0"));
    assert_eq!((argument.delay, argument.spacing, argument.cells, argument.request_cells), (900, 200, 3, 6));
    assert_eq!(argument.check(), Some(class));
    assert_eq!(uapi::Class { reserved: 1, ..argument }.check(), None);
    assert_eq!(uapi::Class::ZERO.check(), None);

    let dial = ioctl::Dial { server: "[::1%5]:7443".parse().unwrap(), key: Key([7; 32]), class: name };
    let argument = uapi::Dial::from(dial);
    assert_eq!((argument.server.ip[15], argument.server.port, argument.server.scope), (1, 7443, 5));
    assert_eq!((argument.key.bytes, argument.check()), ([7; 32], Some(dial)));
}
