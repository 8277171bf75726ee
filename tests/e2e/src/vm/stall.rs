//! A virtio device that stops sending.

use std::io::ErrorKind;
use std::os::unix::net::UnixDatagram;

use anyhow::{Result, ensure};
use pacer_rig::process::wait_until;

use super::Host;

const PEER_MAC: [u8; 6] = [2, 0, 0, 0, 0, 9];

/// The wire is a datagram socket. While its queue is full, QEMU holds the VM's frames in the ring.
pub(super) fn hung_virtio(host: &Host) -> Result<()> {
    let [near, far] = ["near.sock", "far.sock"].map(|name| host.scratch.path(name));
    let wire = UnixDatagram::bind(&far)?;
    wire.set_nonblocking(true)?;
    loop {
        // A new sender each time, so that it is the receiver's queue that fills.
        let filler = UnixDatagram::unbound()?;
        filler.set_nonblocking(true)?;
        match filler.send_to(&[0], &far) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => break,
            sent => sent?,
        };
    }
    let netdev = format!(
        "dgram,id=wire,local.type=unix,local.path={},remote.type=unix,remote.path={}",
        near.display(),
        far.display()
    );
    let mut config = host.config();
    config.set("network", "none");
    config.set("qemu_args", ["-netdev", &netdev, "-device", "virtio-net-pci,netdev=wire,romfile="]);
    config.tenant("alice", "address = \"10.0.2.15/24\"");
    let mut provider = host.start(&config)?;
    let dropped = provider.process.wait_for_line("reset the NIC, as the transmit ring hung: ")?;
    ensure!(!dropped.starts_with("0 "), "the reset counted no frame: {dropped}");

    let request = [
        &[0xff; 6][..],
        &PEER_MAC,
        &[8, 6, 0, 1, 8, 0, 6, 4, 0, 1],
        &PEER_MAC,
        &[10, 0, 2, 9, 0, 0, 0, 0, 0, 0, 10, 0, 2, 15],
    ];
    wait_until("an ARP reply from the restarted device", || {
        let mut frame = [0; 1514];
        while wire.recv(&mut frame).is_ok() {
            if frame.starts_with(&PEER_MAC) {
                return Ok(true);
            }
        }
        match wire.send_to(&request.concat(), &near) {
            Err(error) if error.kind() != ErrorKind::WouldBlock => Err(error.into()),
            _ => Ok(false),
        }
    })?;
    ensure!(provider.admin.status()?["restarts"] == 0, "the VM was restarted");
    Ok(())
}
