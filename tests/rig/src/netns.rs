//! Network namespaces, and a pair of them joined by a veth link.
//!
//! The namespaces have no names and no route out. Each lives only as long as its descriptor or a process
//! in it, so even a killed run leaves nothing to clean up.

use std::fs::File;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::AsRawFd;
use std::process::{self, Command};
use std::{io, panic, thread};

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, setns, unshare};
use pacer_build::tools::{ETHTOOL, IP, NSENTER};
use serde_json::Value;

use crate::emulator::Emulator;
use crate::path::Path;
use crate::process::{CommandExt, wait_until};
use crate::tap;

/// A network namespace, held open by a descriptor.
pub struct Namespace(File);

impl Namespace {
    /// A new namespace with its loopback device up.
    pub fn new() -> Result<Self> {
        let namespace = Self(on_new_thread(|| {
            unshare(CloneFlags::CLONE_NEWNET)
                .context("cannot make a network namespace: run as root, with CAP_SYS_ADMIN")?;
            Ok(File::open("/proc/thread-self/ns/net")?)
        })?);
        namespace.ip("link set lo up")?;
        Ok(namespace)
    }

    /// The program and arguments of `command`, to be run in this namespace under the same process id.
    pub fn enter(&self, command: &Command) -> Command {
        let mut entered = NSENTER.command();
        entered.arg(format!("--net={}", self.path())).arg(command.get_program()).args(command.get_args());
        entered
    }

    /// Calls `open` in this namespace. A socket stays in the namespace that it was made in.
    pub fn open<T: Send>(&self, open: impl FnOnce() -> io::Result<T> + Send) -> Result<T> {
        on_new_thread(|| {
            setns(&self.0, CloneFlags::CLONE_NEWNET)?;
            Ok(open()?)
        })
    }

    /// Runs `ip` with arguments that spaces separate.
    pub fn ip(&self, arguments: &str) -> Result<String> {
        self.enter(&IP.command()).args(arguments.split(' ')).read()
    }

    /// A path by which another program can name it, while this process lives.
    pub fn path(&self) -> String {
        format!("/proc/{}/fd/{}", process::id(), self.0.as_raw_fd())
    }
}

fn on_new_thread<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    thread::scope(|scope| scope.spawn(work).join()).unwrap_or_else(|cause| panic::resume_unwind(cause))
}

/// A server's and a client's namespace, joined by a link with an MTU of 1,500.
pub struct Link {
    /// What lies between the ends of an emulated link. It stops before they go.
    middle: Option<(Emulator, Namespace)>,
    /// The server's host.
    pub server: Namespace,
    /// The client's host.
    pub client: Namespace,
}

impl Link {
    /// The name of the link's device, at both ends.
    pub const DEVICE: &str = "wire0";
    /// The server's IPv4 address.
    pub const SERVER_V4: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1));
    /// The client's IPv4 address.
    pub const CLIENT_V4: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 2));
    /// The server's IPv6 address.
    pub const SERVER_V6: IpAddr = IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1));
    /// The client's IPv6 address.
    pub const CLIENT_V6: IpAddr = IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 2));

    /// The devices in the middle of an emulated link, with their indexes: toward the server, and toward the client.
    const MIDDLE: [(&str, i32); 2] = [("up0", 100), ("down0", 101)];
    /// The server's and the client's hardware addresses on it.
    const MACS: [&str; 2] = ["02:00:00:00:00:01", "02:00:00:00:00:02"];

    /// A link with no added delay.
    pub fn new() -> Result<Self> {
        let (server, client, device) = (Namespace::new()?, Namespace::new()?, Self::DEVICE);
        server.ip(&format!("link add name {device} type veth peer name {device} netns {}", client.path()))?;
        Self::bring_up(server, client, None)
    }

    /// A link on which each single packet takes this path.
    pub fn over(path: Path) -> Result<Self> {
        let (server, middle, client) = (Namespace::new()?, Namespace::new()?, Namespace::new()?);
        let join = |end: &Namespace, (name, index)| {
            let (device, end) = (Self::DEVICE, end.path());
            middle.ip(&format!(
                "link add name {name} index {index} type veth peer name {device} netns {end}"
            ))?;
            // With no address, the middle sends nothing of its own.
            middle.ip(&format!("link set dev {name} addrgenmode none"))?;
            middle.ip(&format!("link set dev {name} up"))?;
            middle.open(|| tap::open(index))
        };
        let taps = [join(&server, Self::MIDDLE[0])?, join(&client, Self::MIDDLE[1])?];
        let link = Self::bring_up(server, client, Some((Emulator::start(taps, path)?, middle)))?;
        // Neighbour discovery is no part of a path, and one lost question would cost a second.
        for (end, mac, peers) in [
            (&link.server, Self::MACS, [Self::CLIENT_V4, Self::CLIENT_V6]),
            (&link.client, [Self::MACS[1], Self::MACS[0]], [Self::SERVER_V4, Self::SERVER_V6]),
        ] {
            end.ip(&format!("link set dev {} address {}", Self::DEVICE, mac[0]))?;
            for peer in peers {
                end.ip(&format!("neighbour replace {peer} lladdr {} dev {}", mac[1], Self::DEVICE))?;
            }
        }
        link.disable_offloads().and(Ok(link))
    }

    fn bring_up(server: Namespace, client: Namespace, middle: Option<(Emulator, Namespace)>) -> Result<Self> {
        let device = Self::DEVICE;
        for (end, v4, v6) in
            [(&server, Self::SERVER_V4, Self::SERVER_V6), (&client, Self::CLIENT_V4, Self::CLIENT_V6)]
        {
            end.ip(&format!("address add {v4}/24 dev {device}"))?;
            end.ip(&format!("address add {v6}/64 dev {device} nodad"))?;
            // A link-local address would appear a second or two later, and a browser drops its requests at that.
            end.ip(&format!("link set dev {device} addrgenmode none"))?;
            end.ip(&format!("link set dev {device} up"))?;
        }
        for end in [&server, &client] {
            wait_until("the link", || Ok(end.ip(&format!("link show dev {device}"))?.contains("state UP")))?;
        }
        Ok(Self { middle, server, client })
    }

    /// Changes the path of a link from [`over`](Self::over). Packets that are under way still arrive.
    pub fn set_path(&self, path: Path) -> Result<()> {
        self.middle.as_ref().context("this link has no emulator")?.0.set_path(path);
        Ok(())
    }

    /// All that has crossed it, both ways.
    pub fn bytes(&self) -> Result<u64> {
        self.client_counts([("rx", "bytes"), ("tx", "bytes")]).map(|[received, sent]| received + sent)
    }

    /// The mean size of the frames that have reached the client.
    pub fn mean_frame_to_client(&self) -> Result<u64> {
        let [bytes, frames] = self.client_counts([("rx", "bytes"), ("rx", "packets")])?;
        bytes.checked_div(frames).context("no frame has reached the client")
    }

    /// Two counters of the client's device, each named by its direction and its unit.
    fn client_counts(&self, names: [(&str, &str); 2]) -> Result<[u64; 2]> {
        let links: Value =
            serde_json::from_str(&self.client.ip(&format!("-j -s link show {}", Self::DEVICE))?)?;
        let [first, second] = names.map(|(way, unit)| links[0]["stats64"][way][unit].as_u64());
        first.zip(second).map(Into::into).context("ip gave no counts")
    }

    /// Makes the kernel split batches before the link, so that a capture shows what a cable would carry.
    pub fn disable_offloads(&self) -> Result<()> {
        for end in [&self.server, &self.client] {
            let features = ["tx-udp-segmentation", "tso", "gso", "gro"].map(|feature| [feature, "off"]);
            end.enter(&ETHTOOL.command()).args(["-K", Self::DEVICE]).args(features.as_flattened()).read()?;
        }
        Ok(())
    }
}
