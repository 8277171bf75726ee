//! Handing QEMU a region as an ivshmem server does, by QEMU's `docs/specs/ivshmem-spec`.
//!
//! A confined QEMU may not open the supervisor's files, but libvirt lets it connect to the socket of a `<shmem>`.

use std::fs::File;
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;

use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use tokio::io::{AsyncWriteExt, Interest};
use tokio::net::UnixStream;

const PROTOCOL_VERSION: i64 = 0;
const PEER_ID: i64 = 0;
/// The message that carries the memory's descriptor.
const MEMORY: i64 = -1;

/// There are no other peers and no interrupts, so the server has nothing more to say after this.
pub(super) async fn serve(mut qemu: UnixStream, region: &File) -> io::Result<()> {
    qemu.write_i64_le(PROTOCOL_VERSION).await?;
    qemu.write_i64_le(PEER_ID).await?;
    let send = || {
        let (descriptors, mut space) =
            ([region.as_fd()], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&descriptors));
        Ok(sendmsg(&qemu, &[IoSlice::new(&MEMORY.to_le_bytes())], &mut control, SendFlags::NOSIGNAL)?)
    };
    qemu.async_io(Interest::WRITABLE, send).await.map(drop)
}
