//! Clients that each make one request after another, through a `connect` of their own.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard};
use std::thread;
use std::time::Instant;

use anyhow::Result;
use pacer_abi::{ClientName, ServerKey};
use pacer_config::key::{self, KeyFile};
use pacer_rig::netns::Namespace;
use pacer_rig::pacer::{Endpoint, Pacer};
use pacer_rig::process::wait_until;
use pacer_rig::scratch::Scratch;
use pacer_rig::tcp;

use super::service::{ADDRESS, ANSWER};

const CLIENTS: usize = 200;
/// Real clients would not take the servers' processors.
const SETTINGS: &str = "[shaper]\nrealtime = false\nepoch = '5ms'\nlanes = 8\ndepth = 64\ncells = 64\n";

#[derive(Clone, Copy, Debug)]
pub(super) struct Request {
    pub(super) began: Instant,
    pub(super) ended: Instant,
    /// The replica that answered it in full, or else the error and the bytes that came before that.
    pub(super) outcome: Result<u8, (io::ErrorKind, usize)>,
}

pub(super) struct Crowd {
    /// Each client's requests so far.
    histories: Mutex<Vec<Vec<Request>>>,
    must_stop: AtomicBool,
}

impl Crowd {
    /// Runs `scenario` once every client has been served, and returns the clients' histories too.
    pub(super) fn with<T>(
        pacer: &Pacer,
        scratch: &Scratch,
        (host, issuer): (&Namespace, &ServerKey),
        scenario: impl FnOnce(&Self) -> Result<T>,
    ) -> Result<(T, Vec<Vec<Request>>)> {
        let (config, logs) = (scratch.write("client.toml", SETTINGS)?, scratch.path("clients"));
        let start = |client: usize| -> Result<Endpoint> {
            let name = ClientName::new(&format!("client{client}")).expect("a valid name");
            let path = logs.with_extension(format!("{client}.key"));
            key::save_any(&path, &KeyFile::Credential(key::issue(issuer, name, None)))?;
            let mut command = host.enter(pacer.connect(ADDRESS, &path).arg("--config").arg(&config));
            pacer.spawn(scratch, "connect", &mut command)
        };
        let mut clients = (0..CLIENTS).map(start).collect::<Result<Vec<_>>>()?;
        let addresses =
            clients.iter_mut().map(|it| Ok(it.process.wait_for_line("listening on ")?.parse()?));
        let addresses: Vec<SocketAddr> = addresses.collect::<Result<_>>()?;

        let crowd =
            Self { histories: Mutex::new(vec![Vec::new(); CLIENTS]), must_stop: AtomicBool::new(false) };
        let outcome = thread::scope(|scope| {
            for (client, &address) in addresses.iter().enumerate() {
                let crowd = &crowd;
                scope.spawn(move || host.open(|| crowd.keep_asking(client, address)));
            }
            let outcome = crowd.wait_until_served().and_then(|()| scenario(&crowd));
            crowd.must_stop.store(true, Relaxed);
            outcome
        });
        clients.iter_mut().try_for_each(|client| client.process.kill())?;
        Ok((outcome?, std::mem::take(&mut crowd.histories())))
    }

    /// Waits until each client has had an answer to a request that it began after this call.
    pub(super) fn wait_until_served(&self) -> Result<()> {
        let now = Instant::now();
        let is_served =
            |history: &Vec<Request>| history.iter().any(|it| it.began > now && it.outcome.is_ok());
        wait_until("every client to be served", || Ok(self.histories().iter().all(is_served)))
    }

    fn histories(&self) -> MutexGuard<'_, Vec<Vec<Request>>> {
        self.histories.lock().expect("no thread panics with this lock")
    }

    fn keep_asking(&self, client: usize, address: SocketAddr) -> io::Result<()> {
        for number in (0..).take_while(|_: &u32| !self.must_stop.load(Relaxed)) {
            let (began, stream) = (Instant::now(), TcpStream::connect(address)?);
            let mut answer = Vec::new();
            let outcome = ask(stream, &format!("{client} {number}\n"), &mut answer);
            let outcome = outcome.map_err(|error| (error.kind(), answer.len()));
            self.histories()[client].push(Request { began, ended: Instant::now(), outcome });
        }
        Ok(())
    }
}

fn ask(stream: TcpStream, request: &str, answer: &mut Vec<u8>) -> io::Result<u8> {
    let mut stream = tcp::prepare(stream)?;
    stream.write_all(request.as_bytes())?;
    stream.read_to_end(answer)?;
    let replica = answer.first().copied().filter(|&replica| *answer == [replica; ANSWER]);
    replica.ok_or_else(|| io::ErrorKind::InvalidData.into())
}
