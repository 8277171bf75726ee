//! The system calls that rustix has no safe form of: bpf(2), ethtool's ioctl, and two for packet sockets.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::ptr;

use libc::c_long;

fn check(result: impl Into<c_long>) -> io::Result<c_long> {
    Some(result.into()).filter(|&result| result >= 0).ok_or_else(io::Error::last_os_error)
}

/// Runs a command on the start of `union bpf_attr`, whose rest the kernel takes for zero.
///
/// # Safety
///
/// `attributes` has the command's layout and no padding, and its addresses are valid for the command.
unsafe fn bpf<T>(command: c_long, attributes: &T) -> io::Result<c_long> {
    // SAFETY: the caller's promise.
    check(unsafe { libc::syscall(libc::SYS_bpf, command, ptr::from_ref(attributes), size_of::<T>()) })
}

/// # Safety
///
/// As for [`bpf`], with a command that returns a new descriptor.
unsafe fn bpf_object<T>(command: c_long, attributes: &T) -> io::Result<OwnedFd> {
    // SAFETY: the caller's promise. Nothing else owns a new descriptor.
    unsafe { Ok(OwnedFd::from_raw_fd(RawFd::try_from(bpf(command, attributes)?).map_err(io::Error::other)?)) }
}

fn address_of<T: ?Sized>(value: &T) -> u64 {
    ptr::from_ref(value).expose_provenance() as u64
}

/// A BPF map from keys of `KEY` bytes to 32 bits.
pub(crate) struct Map<const KEY: usize>(OwnedFd);

#[derive(Clone, Copy)]
pub(crate) enum MapType {
    Hash = 1,
    Sockets = 17,
}

#[repr(C)]
struct Element {
    map: u32,
    reserved: u32,
    key: u64,
    value: u64,
}

impl<const KEY: usize> Map<KEY> {
    pub(crate) fn new(kind: MapType, entries: u32) -> io::Result<Self> {
        const MAP_CREATE: c_long = 0;
        let attributes = [kind as u32, u32::try_from(KEY).map_err(io::Error::other)?, 4, entries];
        // SAFETY: these are the type, the sizes of a key and of a value, and the number of entries.
        unsafe { bpf_object(MAP_CREATE, &attributes) }.map(Self)
    }

    pub(crate) fn fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }

    pub(crate) fn insert(&self, key: &[u8; KEY], value: RawFd) -> io::Result<()> {
        const MAP_UPDATE_ELEM: c_long = 2;
        // SAFETY: the kernel reads a key and a value of the sizes that the map was made with.
        unsafe { bpf(MAP_UPDATE_ELEM, &self.element(key, address_of(&value))) }.map(drop)
    }

    pub(crate) fn remove(&self, key: &[u8; KEY]) -> io::Result<()> {
        const MAP_DELETE_ELEM: c_long = 3;
        // SAFETY: the kernel reads a key of the size that the map was made with.
        unsafe { bpf(MAP_DELETE_ELEM, &self.element(key, 0)) }.map(drop)
    }

    fn element(&self, key: &[u8; KEY], value: u64) -> Element {
        Element { map: self.fd().cast_unsigned(), reserved: 0, key: address_of(key), value }
    }
}

/// `struct bpf_insn`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Instruction {
    pub(crate) code: u8,
    pub(crate) registers: u8,
    pub(crate) offset: i16,
    pub(crate) immediate: i32,
}

/// Loads an XDP program that accepts frames in several buffers, so that drivers take it at any MTU that they can.
pub(crate) fn load_program(instructions: &[Instruction]) -> io::Result<OwnedFd> {
    const PROG_LOAD: c_long = 5;
    const PROG_TYPE_XDP: u32 = 6;
    const XDP_HAS_FRAGS: u32 = 1 << 5;
    #[repr(C)]
    struct Load {
        kind: u32,
        count: u32,
        instructions: u64,
        licence: u64,
        log_and_version: [u32; 5],
        flags: u32,
        name: [u8; 16],
    }
    let attributes = Load {
        kind: PROG_TYPE_XDP,
        count: u32::try_from(instructions.len()).map_err(io::Error::other)?,
        instructions: address_of(instructions),
        licence: address_of(c"MIT OR Apache-2.0"),
        log_and_version: [0; 5],
        flags: XDP_HAS_FRAGS,
        name: *b"pacer\0\0\0\0\0\0\0\0\0\0\0",
    };
    // SAFETY: the kernel reads `count` instructions and a C string.
    unsafe { bpf_object(PROG_LOAD, &attributes) }
}

/// Where an XDP program runs.
#[derive(Clone, Copy)]
pub(crate) enum Hook {
    Generic = 1 << 1,
    Driver = 1 << 2,
}

/// Attaches a program to an interface until the returned link is closed.
pub(crate) fn attach(program: BorrowedFd<'_>, interface: u32, hook: Hook) -> io::Result<OwnedFd> {
    const LINK_CREATE: c_long = 28;
    const ATTACH_XDP: u32 = 37;
    let attributes = [program.as_raw_fd().cast_unsigned(), interface, ATTACH_XDP, hook as u32];
    // SAFETY: these are the program, the target, the type of attachment and its flags.
    unsafe { bpf_object(LINK_CREATE, &attributes) }
}

/// The name of an interface's driver.
pub(crate) fn driver_name(socket: BorrowedFd<'_>, interface: &str) -> io::Result<String> {
    const GDRVINFO: u32 = 3;
    // SAFETY: `struct ethtool_drvinfo` has 196 bytes.
    let info = unsafe { ethtool::<49>(socket, interface, GDRVINFO) }?;
    Ok(info[1..9]
        .iter()
        .flat_map(|word| word.to_ne_bytes())
        .take_while(|&byte| byte != 0)
        .map(char::from)
        .collect())
}

/// How many receive queues an interface uses, the most that it could, and how many transmit queues it uses.
pub(crate) fn channels(socket: BorrowedFd<'_>, interface: &str) -> io::Result<(u32, u32, u32)> {
    const GCHANNELS: u32 = 0x3c;
    // SAFETY: `struct ethtool_channels` has nine words.
    let [_, max_rx, _, _, max_combined, rx, tx, _, combined] =
        unsafe { ethtool(socket, interface, GCHANNELS) }?;
    Ok((rx + combined, max_rx.max(max_combined), tx + combined))
}

/// # Safety
///
/// The command's structure has at most `N` words.
unsafe fn ethtool<const N: usize>(
    socket: BorrowedFd<'_>,
    interface: &str,
    command: u32,
) -> io::Result<[u32; N]> {
    let mut words = [0; N];
    words[0] = command;
    // SAFETY: zeros are a valid `ifreq`.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    for (place, byte) in request.ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(interface.bytes()) {
        *place = libc::c_char::from_ne_bytes([byte]);
    }
    request.ifr_ifru.ifru_data = words.as_mut_ptr().cast();
    // SAFETY: the name ends in a zero, and the caller vouches for the size of the data.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &mut request) })?;
    Ok(words)
}

/// Has a packet socket hear those of an interface's frames that a classic BPF filter accepts.
pub(crate) fn listen(socket: BorrowedFd<'_>, interface: u32, filter: &[libc::sock_filter]) -> io::Result<()> {
    let narrow = |value: i32| u16::try_from(value).map_err(io::Error::other);
    let program = libc::sock_fprog {
        len: u16::try_from(filter.len()).map_err(io::Error::other)?,
        filter: filter.as_ptr().cast_mut(),
    };
    let (fd, option) = (socket.as_raw_fd(), ptr::from_ref(&program).cast());
    // SAFETY: the kernel reads a `sock_fprog`, and copies the instructions to which that points.
    check(unsafe {
        libc::setsockopt(fd, libc::SOL_SOCKET, libc::SO_ATTACH_FILTER, option, length(&program))
    })?;
    let address = libc::sockaddr_ll {
        sll_family: narrow(libc::AF_PACKET)?,
        sll_protocol: narrow(libc::ETH_P_ALL)?.to_be(),
        sll_ifindex: interface.cast_signed(),
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 0,
        sll_addr: [0; 8],
    };
    // SAFETY: the kernel reads one `sockaddr_ll`.
    check(unsafe { libc::bind(fd, ptr::from_ref(&address).cast(), length(&address)) }).map(drop)
}

fn length<T>(value: &T) -> libc::socklen_t {
    size_of_val(value).try_into().unwrap_or(0)
}
