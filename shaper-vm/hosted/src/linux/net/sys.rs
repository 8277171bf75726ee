//! `sendmmsg`, `recvmmsg` and their control messages, over buffers that are allocated once.

#![allow(unsafe_code)]
// The types of `msghdr`'s and `timespec`'s fields differ between C libraries and architectures.
#![allow(clippy::useless_conversion, clippy::cast_possible_truncation)]

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::{io, mem, ptr};

use libc::{
    c_int, cmsghdr, in_pktinfo, in6_pktinfo, iovec, mmsghdr, msghdr, sock_extended_err, sockaddr_in,
    sockaddr_in6,
};
use pacer_abi::Nanos;

use crate::linux::clock::nanos;

/// Room for the largest datagram, or for a run that receive offload has joined.
const RECEIVE_BUFFER: usize = 1 << 16;

/// `MSG_PROBE`, which the C libraries call `MSG_PROXY` or leave out: do all but build and send the packet.
const MSG_PROBE: c_int = 0x10;

// From the kernel's `errqueue.h`.
const SO_EE_ORIGIN_TXTIME: u8 = 6;
const SO_EE_CODE_TXTIME_MISSED: u8 = 2;

/// How often a call is made that fails with what may be ICMP's report on an earlier datagram.
const TRIES: usize = 4;

/// Plain old data: a C type made of integers and raw pointers.
///
/// # Safety
/// Every bit pattern must be a valid value.
unsafe trait Pod: Copy {
    fn zero() -> Self {
        // SAFETY: the trait's contract.
        unsafe { mem::zeroed() }
    }
}

macro_rules! pod {
    ($($type:ty),*) => {$(
        // SAFETY: each type listed holds only integers and raw pointers.
        unsafe impl Pod for $type {}
    )*};
}
pod!(u16, u64, c_int, libc::timespec, sock_extended_err);
pod!(in_pktinfo, in6_pktinfo, sockaddr_in, sockaddr_in6, mmsghdr, Metadata);

/// What a message header points to, apart from the data.
#[derive(Clone, Copy)]
struct Metadata {
    /// Large enough, and aligned, for either family.
    name: sockaddr_in6,
    /// Aligned for `cmsghdr`, with room for a stamp, a segment size and an address of each family.
    control: Controls,
}

type Controls = [u64; 20];

pub(super) fn set_option(fd: BorrowedFd<'_>, level: c_int, name: c_int, value: c_int) -> io::Result<()> {
    let size = size_of::<c_int>() as libc::socklen_t;
    // SAFETY: the pointer and the size describe `value`, which outlives the call.
    count(unsafe { libc::setsockopt(fd.as_raw_fd(), level, name, (&raw const value).cast(), size) }).map(drop)
}

fn count(result: c_int) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}

/// As [`count`], for a send or a receive. An ICMP error fails the socket's next call, whichever peer that is for, and
/// is then cleared. So one peer's errors must not cost the others their datagrams.
fn despite_icmp(mut call: impl FnMut() -> c_int) -> io::Result<usize> {
    use libc::{
        EACCES, ECONNREFUSED, EHOSTDOWN, EHOSTUNREACH, EMSGSIZE, ENETUNREACH, ENONET, ENOPROTOOPT,
        EOPNOTSUPP, EPROTO,
    };
    const FROM_ICMP: [c_int; 10] = [
        EACCES,
        ECONNREFUSED,
        EHOSTDOWN,
        EHOSTUNREACH,
        EMSGSIZE,
        ENETUNREACH,
        ENONET,
        ENOPROTOOPT,
        EOPNOTSUPP,
        EPROTO,
    ];
    for _ in 1..TRIES {
        match count(call()) {
            Err(error) if error.raw_os_error().is_some_and(|code| FROM_ICMP.contains(&code)) => {}
            outcome => return outcome,
        }
    }
    count(call())
}

/// One message: a datagram, or a run of equal ones from one sender, of which the last may be shorter.
pub(super) struct Received<'a> {
    pub(super) data: &'a mut [u8],
    pub(super) from: SocketAddr,
    /// The address that it was sent to.
    pub(super) local: Option<IpAddr>,
    /// Its arrival, on the wall clock.
    pub(super) stamp: Option<Nanos>,
    /// The size of each datagram in a run.
    pub(super) segment: Option<usize>,
    /// Why it is on the error queue, if it is.
    error: Option<sock_extended_err>,
}

/// What the error queue says of a message that had a launch time.
pub(super) enum Report {
    /// It asked for a timestamp, and reached the driver at this time on the wall clock.
    Sent { at: Nanos },
    /// `etf` dropped it. Unless it `was_queued`, the send failed too. The `bytes` include headers.
    Dropped { launch_time: Nanos, bytes: usize, was_queued: bool },
}

impl Received<'_> {
    fn report(self) -> Option<Report> {
        let error = self.error?;
        match error.ee_origin {
            libc::SO_EE_ORIGIN_TIMESTAMPING => Some(Report::Sent { at: self.stamp? }),
            SO_EE_ORIGIN_TXTIME => Some(Report::Dropped {
                launch_time: Nanos::from(error.ee_data) << 32 | Nanos::from(error.ee_info),
                bytes: self.data.len(),
                was_queued: error.ee_code == SO_EE_CODE_TXTIME_MISSED,
            }),
            _ => None,
        }
    }
}

/// Buffers for one `recvmmsg`.
pub(super) struct Receiver {
    headers: Box<[mmsghdr]>,
    metadata: Box<[Metadata]>,
    vectors: Vec<iovec>,
    data: Box<[u8]>,
}

impl Receiver {
    pub(super) fn new(messages: usize) -> Self {
        Self {
            headers: vec![Pod::zero(); messages].into(),
            metadata: vec![Pod::zero(); messages].into(),
            vectors: Vec::with_capacity(messages),
            // Not zeros, which the allocator would leave to be faulted in during an epoch.
            data: vec![1; messages * RECEIVE_BUFFER].into(),
        }
    }

    /// Reads up to `limit` messages without waiting, and returns how many there were, and them.
    pub(super) fn receive<'a>(
        &'a mut self,
        fd: BorrowedFd<'_>,
        limit: usize,
    ) -> io::Result<(usize, impl Iterator<Item = Received<'a>> + use<'a>)> {
        self.call(fd, limit, 0)
    }

    /// Reads the error queue until the buffers are full, and returns whether they are, and all but ICMP's errors.
    pub(super) fn reports<'a>(
        &'a mut self,
        fd: BorrowedFd<'_>,
    ) -> (bool, impl Iterator<Item = Report> + use<'a>) {
        let limit = self.headers.len();
        // The only error is an empty queue.
        let (got, messages) = self.call(fd, limit, libc::MSG_ERRQUEUE).ok().unzip();
        (got == Some(limit), messages.into_iter().flatten().filter_map(Received::report))
    }

    fn call<'a>(
        &'a mut self,
        fd: BorrowedFd<'_>,
        limit: usize,
        flags: c_int,
    ) -> io::Result<(usize, impl Iterator<Item = Received<'a>> + use<'a>)> {
        self.vectors.clear();
        let buffers = self.data.chunks_exact_mut(RECEIVE_BUFFER).take(limit);
        self.vectors
            .extend(buffers.map(|data| iovec { iov_base: data.as_mut_ptr().cast(), iov_len: data.len() }));
        let wanted = self.vectors.len();
        for ((header, meta), vector) in self.headers.iter_mut().zip(&mut self.metadata).zip(&mut self.vectors)
        {
            let header = &mut header.msg_hdr;
            header.msg_name = (&raw mut meta.name).cast();
            header.msg_namelen = size_of_val(&meta.name) as _;
            header.msg_control = (&raw mut meta.control).cast();
            header.msg_controllen = size_of_val(&meta.control) as _;
            header.msg_iov = vector;
            header.msg_iovlen = 1;
        }
        let (headers, flags) = (self.headers.as_mut_ptr(), (flags | libc::MSG_DONTWAIT) as _);
        // SAFETY: the first `wanted` headers have just been pointed at live, disjoint buffers.
        let got = despite_icmp(|| unsafe {
            libc::recvmmsg(fd.as_raw_fd(), headers, wanted as _, flags, ptr::null_mut())
        })?;

        let filled =
            self.headers[..got].iter().zip(&self.metadata).zip(self.data.chunks_exact_mut(RECEIVE_BUFFER));
        let messages = filled.filter_map(|((header, meta), data)| {
            let data = data.get_mut(..header.msg_len as usize)?;
            let from = read_name(&meta.name);
            let mut message = Received { data, from, local: None, stamp: None, segment: None, error: None };
            // SAFETY: the kernel has just filled this header's control buffer, which is still borrowed.
            unsafe { read_controls(&header.msg_hdr, &mut message) };
            Some(message)
        });
        Ok((got, messages))
    }
}

/// # Safety
/// `header` must point to a live control buffer that the kernel filled.
unsafe fn read_controls(header: &msghdr, message: &mut Received<'_>) {
    // SAFETY: the caller's promise; the macros keep within `msg_controllen` and end with null, and
    // `value` gets only whole control messages.
    unsafe {
        let mut control = libc::CMSG_FIRSTHDR(header);
        while !control.is_null() {
            match ((*control).cmsg_level, (*control).cmsg_type) {
                (libc::SOL_SOCKET, libc::SCM_TIMESTAMPNS) => {
                    let time = value::<libc::timespec>(control);
                    message.stamp = time.map(|time| nanos(time.tv_sec.into(), time.tv_nsec.into()));
                }
                (libc::SOL_UDP, libc::UDP_GRO) => {
                    message.segment = value::<c_int>(control).and_then(|size| size.try_into().ok());
                }
                (libc::IPPROTO_IP, libc::IP_PKTINFO) => {
                    let info = value::<in_pktinfo>(control);
                    message.local = info.map(|info| info.ipi_spec_dst.s_addr.to_ne_bytes().into());
                }
                (libc::IPPROTO_IPV6, libc::IPV6_PKTINFO) => {
                    message.local = value::<in6_pktinfo>(control).map(|info| info.ipi6_addr.s6_addr.into());
                }
                (libc::IPPROTO_IP, libc::IP_RECVERR) | (libc::IPPROTO_IPV6, libc::IPV6_RECVERR) => {
                    message.error = value(control);
                }
                _ => {}
            }
            control = libc::CMSG_NXTHDR(header, control);
        }
    }
}

/// # Safety
/// `control` must point to a control message of the length that it states.
unsafe fn value<T: Pod>(control: *const cmsghdr) -> Option<T> {
    // SAFETY: the data is read only if the stated length covers it, and any bits are a valid `T`.
    unsafe {
        let whole = (*control).cmsg_len >= libc::CMSG_LEN(size_of::<T>() as _) as _;
        whole.then(|| libc::CMSG_DATA(control).cast::<T>().read_unaligned())
    }
}

fn read_name(name: &sockaddr_in6) -> SocketAddr {
    let port = u16::from_be(name.sin6_port);
    if c_int::from(name.sin6_family) == libc::AF_INET {
        // SAFETY: `sockaddr_in` is no larger and no more aligned than `sockaddr_in6`, and is `Pod`.
        let name = unsafe { ptr::from_ref(name).cast::<sockaddr_in>().read() };
        (Ipv4Addr::from(name.sin_addr.s_addr.to_ne_bytes()), port).into()
    } else {
        SocketAddrV6::new(Ipv6Addr::from(name.sin6_addr.s6_addr), port, 0, name.sin6_scope_id).into()
    }
}

fn write_name(name: &mut sockaddr_in6, address: SocketAddr) -> libc::socklen_t {
    match address {
        SocketAddr::V4(address) => {
            let mut short = sockaddr_in::zero();
            short.sin_family = libc::AF_INET as _;
            short.sin_port = address.port().to_be();
            short.sin_addr.s_addr = u32::from_ne_bytes(address.ip().octets());
            // SAFETY: `sockaddr_in` is no larger and no more aligned than `sockaddr_in6`, and has no
            // padding that would leave part of it uninitialised.
            unsafe { ptr::from_mut(name).cast::<sockaddr_in>().write(short) };
            size_of::<sockaddr_in>() as _
        }
        SocketAddr::V6(address) => {
            *name = Pod::zero();
            name.sin6_family = libc::AF_INET6 as _;
            name.sin6_port = address.port().to_be();
            name.sin6_addr.s6_addr = address.ip().octets();
            name.sin6_scope_id = address.scope_id();
            size_of::<sockaddr_in6>() as _
        }
    }
}

/// Appends a control message to the `used` bytes of `control`, and returns the bytes now used.
fn write_control<T: Pod>(control: &mut [u64], used: usize, level: c_int, kind: c_int, value: T) -> usize {
    // SAFETY: these two only do arithmetic.
    let (length, space) =
        unsafe { (libc::CMSG_LEN(size_of::<T>() as _), libc::CMSG_SPACE(size_of::<T>() as _)) };
    let end = used + space as usize;
    assert!(end <= size_of_val(control) && used.is_multiple_of(align_of::<cmsghdr>()));
    // SAFETY: the assertion shows that the header is aligned and that it and the value fit.
    unsafe {
        let header = control.as_mut_ptr().byte_add(used).cast::<cmsghdr>();
        (*header).cmsg_len = length as _;
        (*header).cmsg_level = level;
        (*header).cmsg_type = kind;
        libc::CMSG_DATA(header).cast::<T>().write_unaligned(value);
    }
    end
}

/// The launch time comes first, so that it can be written again.
fn write_launch_time(control: &mut Controls, time: Nanos) -> usize {
    write_control(control, 0, libc::SOL_SOCKET, libc::SCM_TXTIME, time)
}

/// Headers for one epoch's `sendmmsg` calls.
pub(super) struct Sender {
    headers: Vec<mmsghdr>,
    metadata: Vec<Metadata>,
    vectors: Vec<iovec>,
}

// SAFETY: its pointers are used only through `Messages`, which borrows it, and `stage` sets them all anew for that.
unsafe impl Send for Sender {}

impl Sender {
    pub(super) fn new(datagrams: usize) -> Self {
        Self {
            headers: Vec::with_capacity(datagrams),
            metadata: Vec::with_capacity(datagrams),
            vectors: Vec::with_capacity(datagrams),
        }
    }

    /// Builds the headers for `messages`, which stay borrowed until they have been sent.
    pub(super) fn stage<'a>(
        &'a mut self,
        messages: impl Iterator<Item = (impl Into<Envelope>, impl Iterator<Item = &'a [u8]>)>,
    ) -> Messages<'a> {
        self.headers.clear();
        self.metadata.clear();
        self.vectors.clear();
        for (envelope, datagrams) in messages {
            self.push(envelope.into(), datagrams);
        }
        // Only now can the vectors no longer move.
        let mut vector = self.vectors.as_mut_ptr();
        for (header, meta) in self.headers.iter_mut().zip(&mut self.metadata) {
            let header = &mut header.msg_hdr;
            header.msg_name = (&raw mut meta.name).cast();
            header.msg_control = (&raw mut meta.control).cast();
            header.msg_iov = vector;
            vector = vector.wrapping_add(header.msg_iovlen as _);
        }
        Messages { headers: &mut self.headers }
    }

    /// Has the kernel look up `route` for the socket `fd`, and send nothing.
    pub(super) fn probe(&mut self, fd: BorrowedFd<'_>, route: Route) -> io::Result<()> {
        self.stage([(route, std::iter::empty())].into_iter()).call(fd, 0..1, MSG_PROBE).map(drop)
    }

    fn push<'a>(&mut self, envelope: Envelope, datagrams: impl Iterator<Item = &'a [u8]>) {
        let Envelope { route, has_launch_time, wants_timestamp } = envelope;
        let first = self.vectors.len();
        self.vectors.extend(
            datagrams.map(|data| iovec { iov_base: data.as_ptr().cast_mut().cast(), iov_len: data.len() }),
        );
        let (mut header, mut meta) = (mmsghdr::zero(), Metadata::zero());
        header.msg_hdr.msg_namelen = write_name(&mut meta.name, route.to);
        header.msg_hdr.msg_iovlen = (self.vectors.len() - first) as _;

        let mut used = if has_launch_time { write_launch_time(&mut meta.control, 0) } else { 0 };
        if wants_timestamp {
            let flags = libc::SOF_TIMESTAMPING_TX_SOFTWARE.cast_signed();
            used = write_control(&mut meta.control, used, libc::SOL_SOCKET, libc::SO_TIMESTAMPING, flags);
        }
        used = match route.source {
            None => used,
            Some(IpAddr::V4(source)) => {
                let mut info = in_pktinfo::zero();
                info.ipi_spec_dst.s_addr = u32::from_ne_bytes(source.octets());
                write_control(&mut meta.control, used, libc::IPPROTO_IP, libc::IP_PKTINFO, info)
            }
            Some(IpAddr::V6(source)) => {
                let mut info = in6_pktinfo::zero();
                info.ipi6_addr.s6_addr = source.octets();
                write_control(&mut meta.control, used, libc::IPPROTO_IPV6, libc::IPV6_PKTINFO, info)
            }
        };
        // `send_one` relies on the segment size coming last.
        if let [segment, _, ..] = &self.vectors[first..] {
            used = write_control(
                &mut meta.control,
                used,
                libc::SOL_UDP,
                libc::UDP_SEGMENT,
                segment.iov_len as u16,
            );
        }
        header.msg_hdr.msg_controllen = used as _;
        self.headers.push(header);
        self.metadata.push(meta);
    }
}

/// Where a message goes, and from which local address if the kernel is not to choose.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Route {
    pub(super) to: SocketAddr,
    pub(super) source: Option<IpAddr>,
}

/// All of a message but its datagrams.
#[derive(Clone, Copy)]
pub(super) struct Envelope {
    pub(super) route: Route,
    /// [`Messages::set_launch_time`] gives the time.
    pub(super) has_launch_time: bool,
    pub(super) wants_timestamp: bool,
}

impl From<Route> for Envelope {
    fn from(route: Route) -> Self {
        Self { route, has_launch_time: false, wants_timestamp: false }
    }
}

/// Messages ready to send. One of several datagrams is left for the kernel to segment.
pub(super) struct Messages<'a> {
    headers: &'a mut [mmsghdr],
}

impl Messages<'_> {
    /// For a message that was staged to have one.
    pub(super) fn set_launch_time(&mut self, message: usize, time: Nanos) {
        let control = self.headers[message].msg_hdr.msg_control.cast::<Controls>();
        // SAFETY: `stage` pointed this at the message's own controls, which `self` keeps borrowed exclusively.
        write_launch_time(unsafe { &mut *control }, time);
    }

    /// Sends some of `messages`, from the start. An error belongs to the first of them.
    pub(super) fn send(&mut self, fd: BorrowedFd<'_>, messages: Range<usize>) -> io::Result<usize> {
        self.call(fd, messages, 0)
    }

    fn call(&mut self, fd: BorrowedFd<'_>, messages: Range<usize>, flags: c_int) -> io::Result<usize> {
        let headers = &mut self.headers[messages];
        let flags = (flags | libc::MSG_DONTWAIT) as _;
        // SAFETY: `stage` pointed these headers at memory that `self` keeps borrowed.
        despite_icmp(|| unsafe {
            libc::sendmmsg(fd.as_raw_fd(), headers.as_mut_ptr(), headers.len() as _, flags)
        })
    }

    /// Sends one datagram out of a message of several, by itself.
    pub(super) fn send_one(&mut self, fd: BorrowedFd<'_>, message: usize, datagram: usize) -> io::Result<()> {
        let mut header = self.headers[message];
        let inner = &mut header.msg_hdr;
        assert!(inner.msg_iovlen > 1 && inner.msg_iovlen > datagram as _);
        inner.msg_iov = inner.msg_iov.wrapping_add(datagram);
        inner.msg_iovlen = 1;
        // SAFETY: this only does arithmetic.
        let segment_size = unsafe { libc::CMSG_SPACE(size_of::<u16>() as _) };
        inner.msg_controllen = (inner.msg_controllen as libc::c_uint - segment_size) as _;
        Messages { headers: std::slice::from_mut(&mut header) }.send(fd, 0..1).map(drop)
    }
}
