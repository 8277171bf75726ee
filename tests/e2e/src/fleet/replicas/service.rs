//! Replicas of `serve`, each in a network namespace of its own, behind the rules that kube-proxy writes for a UDP Service.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;
use pacer_build::tools::{CONNTRACK, NFT};
use pacer_rig::netns::{Link, Namespace};
use pacer_rig::pacer::{Endpoint, Pacer};
use pacer_rig::process::{CommandExt, signal};
use pacer_rig::scratch::Scratch;
use pacer_rig::tcp::{ANY_PORT, Server};

const PORT: u16 = 7443;
/// What clients dial.
pub(super) const ADDRESS: SocketAddr = SocketAddr::new(Link::SERVER_V4, PORT);
/// The bytes of an answer. Each is the number of the replica that gave it.
pub(super) const ANSWER: usize = 3000;

/// An exchange lasts 1.2 s, so that two processors can run all the clients.
const CLASSES: &str = "\
[class.default]
delay = '900ms'
spacing = '100ms'
cells = 3
request_cells = 1
request_delay = '100ms'

[shaper]
epoch = '2ms'
spin = false
heartbeat = '500ms'
tunnels = 512
depth = 64
cells = 8192
";

pub(super) struct Service<'a> {
    pacer: &'a Pacer,
    scratch: &'a Scratch,
    node: &'a Namespace,
    key: PathBuf,
    started: u8,
    /// Each request that has reached any replica's back end.
    pub(super) requests: Arc<Mutex<Vec<String>>>,
}

pub(super) struct Replica {
    pub(super) number: u8,
    serve: Endpoint,
    _backend: Server,
    pod: Namespace,
}

fn pod_address(number: u8) -> Ipv4Addr {
    Ipv4Addr::new(10, 0, number, 2)
}

impl<'a> Service<'a> {
    pub(super) fn new(
        pacer: &'a Pacer,
        scratch: &'a Scratch,
        node: &'a Namespace,
        key: PathBuf,
    ) -> Result<Self> {
        node.open(|| fs::write("/proc/sys/net/ipv4/ip_forward", "1"))?;
        Ok(Self { pacer, scratch, node, key, started: 0, requests: Arc::default() })
    }

    /// Starts a replica that has `drain` to finish in. No client reaches it until it is [routed to](Self::route).
    pub(super) fn start(&mut self, drain: &str) -> Result<Replica> {
        self.started += 1;
        let (number, pod) = (self.started, Namespace::new()?);
        self.node.ip(&format!("link add pod{number} up type veth peer name eth0 netns {}", pod.path()))?;
        self.node.ip(&format!("address add 10.0.{number}.1/24 dev pod{number}"))?;
        pod.ip(&format!("address add {}/24 dev eth0", pod_address(number)))?;
        pod.ip("link set eth0 up")?;
        pod.ip(&format!("route add default via 10.0.{number}.1"))?;

        let requests = Arc::clone(&self.requests);
        let backend = Server::start(pod.open(|| TcpListener::bind(ANY_PORT))?, move |mut stream| {
            let request = BufReader::new(&stream).lines().next().transpose()?;
            requests.lock().expect("no thread panics with this lock").extend(request);
            stream.write_all(&[number; ANSWER])
        })?;
        let classes = self.scratch.write("classes.toml", CLASSES)?;
        let mut command =
            self.pacer.serve((Ipv4Addr::UNSPECIFIED, PORT).into(), backend.address, &self.key, &classes);
        let serve =
            self.pacer.start(self.scratch, "serve", &mut pod.enter(command.args(["--drain", drain])))?;
        Ok(Replica { number, serve, _backend: backend, pod })
    }

    /// Sends each new source port to one of these, at random. The ports that have a replica keep it.
    pub(super) fn route(&self, ready: &[Replica]) -> Result<()> {
        let map: Vec<_> =
            (0..).zip(ready).map(|(index, it)| format!("{index} : {}", pod_address(it.number))).collect();
        let rules = format!(
            "add table ip service; add chain ip service prerouting {{ type nat hook prerouting priority dstnat; }}; \
             flush chain ip service prerouting; \
             add rule ip service prerouting ip daddr {} udp dport {PORT} dnat to numgen random mod {} map {{ {} }}",
            ADDRESS.ip(),
            ready.len(),
            map.join(", ")
        );
        self.node.enter(&NFT.command()).arg(rules).read().map(drop)
    }

    /// Forgets which ports lead to a replica.
    pub(super) fn forget(&self, replica: &Replica) -> Result<()> {
        let source = pod_address(replica.number).to_string();
        self.node.enter(&CONNTRACK.command()).args(["--delete", "--reply-src", &source]).read().map(drop)
    }
}

impl Replica {
    pub(super) fn terminate(&mut self) -> Result<()> {
        signal(self.serve.process.id(), Signal::SIGTERM)?;
        self.serve.process.wait_for_line("draining").map(drop)
    }

    pub(super) fn wait(&mut self) -> Result<()> {
        let status = self.serve.process.wait()?;
        ensure!(status.success(), "replica {} ended with {status}", self.number);
        Ok(())
    }

    /// Ends it as the loss of its host would. Nothing more leaves it, and no error comes back from its address.
    pub(super) fn kill(&mut self) -> Result<()> {
        let rules =
            "add table ip dead; add chain ip dead out { type filter hook output priority 0; policy drop; }";
        self.pod.enter(&NFT.command()).arg(rules).read()?;
        self.serve.process.kill()
    }
}
