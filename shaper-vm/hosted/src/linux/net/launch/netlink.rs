//! Reading the queueing disciplines from rtnetlink(7).

use std::io;

use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, recv, send, socket_with};

/// The sizes of a `nlmsghdr` and of a `tcmsg`.
const HEADER: u8 = 16;
const TCMSG: u8 = 20;

/// The kernel puts no more than this in one datagram of a dump.
const LARGEST_REPLY: usize = 32 << 10;

/// One queueing discipline.
#[derive(Debug)]
pub(super) struct Qdisc {
    /// Its interface's index.
    pub(super) interface: u32,
    pub(super) handle: u32,
    pub(super) parent: u32,
    pub(super) kind: String,
    /// In a format of the kind's own.
    pub(super) options: Vec<u8>,
}

/// Those of every interface.
pub(super) fn qdiscs() -> io::Result<Vec<Qdisc>> {
    let netlink = socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
    let flags = u16::try_from(libc::NLM_F_REQUEST | libc::NLM_F_DUMP).map_err(io::Error::other)?;
    let mut request = [0; (HEADER + TCMSG) as usize];
    request[..4].copy_from_slice(&u32::from(HEADER + TCMSG).to_ne_bytes());
    request[4..6].copy_from_slice(&libc::RTM_GETQDISC.to_ne_bytes());
    request[6..8].copy_from_slice(&flags.to_ne_bytes());
    send(&netlink, &request, SendFlags::empty())?;

    let (mut qdiscs, mut reply) = (Vec::new(), vec![0; LARGEST_REPLY]);
    loop {
        let (length, _) = recv(&netlink, &mut reply[..], RecvFlags::empty())?;
        let mut rest = &reply[..length];
        while !rest.is_empty() {
            let (kind, body) = next_message(&mut rest).ok_or(io::ErrorKind::InvalidData)?;
            if matches!(kind.into(), libc::NLMSG_DONE | libc::NLMSG_ERROR) {
                return match u32_at(body, 0).map_or(0, u32::cast_signed) {
                    0 => Ok(qdiscs),
                    code => Err(io::Error::from_raw_os_error(-code)),
                };
            }
            qdiscs.push(parse(body).ok_or(io::ErrorKind::InvalidData)?);
        }
    }
}

/// Takes a message off the front, and returns its type and its body.
fn next_message<'a>(rest: &mut &'a [u8]) -> Option<(u16, &'a [u8])> {
    let length = u32_at(rest, 0)? as usize;
    let message = (u16_at(rest, 4)?, rest.get(HEADER.into()..length)?);
    *rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
    Some(message)
}

fn parse(body: &[u8]) -> Option<Qdisc> {
    let attributes = body.get(TCMSG.into()..)?;
    let kind = attribute(attributes, libc::TCA_KIND)?.strip_suffix(&[0])?;
    Some(Qdisc {
        interface: u32_at(body, 4)?,
        handle: u32_at(body, 8)?,
        parent: u32_at(body, 12)?,
        kind: String::from_utf8_lossy(kind).into_owned(),
        options: attribute(attributes, libc::TCA_OPTIONS).unwrap_or_default().to_vec(),
    })
}

/// The value of the attribute of this type.
pub(super) fn attribute(mut attributes: &[u8], wanted: u16) -> Option<&[u8]> {
    /// The other bits are flags.
    const TYPE: u16 = 0x3fff;
    loop {
        let length = usize::from(u16_at(attributes, 0)?);
        let value = attributes.get(4..length)?;
        if u16_at(attributes, 2)? & TYPE == wanted {
            return Some(value);
        }
        attributes = attributes.get(length.next_multiple_of(4)..)?;
    }
}

pub(super) fn u16_at(bytes: &[u8], offset: usize) -> Option<u16> {
    bytes.get(offset..)?.first_chunk().copied().map(u16::from_ne_bytes)
}

pub(super) fn u32_at(bytes: &[u8], offset: usize) -> Option<u32> {
    bytes.get(offset..)?.first_chunk().copied().map(u32::from_ne_bytes)
}
