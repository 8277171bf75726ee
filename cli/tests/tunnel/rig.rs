//! Real `pacer` processes on loopback, with the test as both the client and the back end.

use std::io::{self, BufRead, BufReader, Read};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Output, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};
use std::{fs, thread};

use rustix::net::sockopt::set_socket_timeout;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

/// Only a failing test waits this long.
pub(crate) const PATIENCE: Duration = Duration::from_secs(60);

pub(crate) const SERVE: &str = "serve --listen 127.0.0.1:0 --key alice.key --classes classes.toml";

/// Takes little of a machine that many tests share: no spinning, few wake-ups, and a small region to clear.
pub(crate) const SHAPER: &str = "shaper = { spin = false, realtime = false, epoch = '2ms', tunnels = 8, lanes = 16, depth = 512, cells = 1024 }\n";

/// The delays leave room for a busy test machine.
const CLASSES: &str = r#"
[class.default]
delay = "500ms"
spacing = "200us"
cells = 40
request_delay = "100ms"
greeting_delay = "1s"

[class.large]
delay = "500ms"
spacing = "200us"
cells = 300
request_delay = "100ms"
greeting_delay = "1s"

[class.steady]
steady = true
spacing = "500us"
"#;

/// A directory with a key and a classes file, which is also the processes' runtime directory.
pub(crate) struct Home(TempDir);

impl Home {
    pub(crate) fn new() -> Self {
        let home = Self(TempDir::new().unwrap());
        fs::write(home.path("classes.toml"), [SHAPER, CLASSES].concat()).unwrap();
        fs::write(home.path("client.toml"), SHAPER).unwrap();
        assert!(home.run("keygen --out alice.key").status.success());
        home
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub(crate) fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_pacer"));
        command.args(line.split_whitespace()).current_dir(&self.0).env("XDG_RUNTIME_DIR", self.0.path());
        command
    }

    pub(crate) fn run(&self, line: &str) -> Output {
        self.command(line).output().unwrap()
    }

    /// Starts a service, and waits until it listens.
    pub(crate) fn start(&self, line: &str) -> Process {
        let (mut process, ready) = self.spawn(line);
        process.address = ready.strip_prefix("listening on ").unwrap().parse().unwrap();
        process
    }

    /// Starts `connect`, and waits until its tunnel is up.
    pub(crate) fn connect(&self, serve: &Process, options: &str) -> Process {
        let connect = self.start(&format!("connect {} --listen 127.0.0.1:0 -v {options}", serve.address));
        connect.logs("top speed");
        connect
    }

    /// Starts a supervisor, and waits until its shaper serves.
    pub(crate) fn supervise(&self, line: &str) -> Process {
        let (process, ready) = self.spawn(line);
        assert!(ready.starts_with("ready"), "{ready}");
        process
    }

    /// Starts a process, and returns at once with the lines of its output to come.
    pub(crate) fn launch(&self, line: &str) -> (Process, Receiver<String>) {
        let mut child = self.command(line).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let (stdout, log) = (lines(child.stdout.take().unwrap()), lines(child.stderr.take().unwrap()));
        (Process { child, log, address: ([0; 4], 0).into() }, stdout)
    }

    fn spawn(&self, line: &str) -> (Process, String) {
        let (process, stdout) = self.launch(line);
        (process, stdout.recv_timeout(PATIENCE).expect("the process never listened"))
    }

    /// Waits for a public counter, which lags a little, to reach `least`.
    pub(crate) fn traffic(&self, role: &str, counter: &str, least: u64) -> u64 {
        eventually(counter, || self.status(role)["traffic"][counter].as_u64().filter(|&count| count >= least))
    }

    pub(crate) fn status(&self, role: &str) -> Value {
        let document: Value = serde_json::from_slice(&self.run("status --json").stdout).unwrap();
        assert_eq!(document["version"], 1);
        document["processes"]
            .as_array()
            .unwrap()
            .iter()
            .find(|process| process["role"] == role)
            .unwrap()
            .clone()
    }
}

#[track_caller]
pub(crate) fn refuses(home: &Home, line: &str, words: &str) {
    let output = home.run(line);
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success() && output.stdout.is_empty(), "{output:?}");
    assert!(message.contains(words), "{message}");
}

fn lines(pipe: impl Read + Send + 'static) -> Receiver<String> {
    let (sender, receiver) = channel();
    thread::spawn(move || {
        for line in BufReader::new(pipe).lines().map_while(Result::ok) {
            eprintln!("{line}");
            // Keep emptying the pipe after the test has lost interest.
            let _ = sender.send(line);
        }
    });
    receiver
}

pub(crate) struct Process {
    child: Child,
    log: Receiver<String>,
    pub address: SocketAddr,
}

impl Process {
    /// Waits for the next line of the log that holds `words`.
    pub(crate) fn logs(&self, words: &str) -> String {
        let deadline = Instant::now() + PATIENCE;
        std::iter::from_fn(|| self.log.recv_timeout(deadline.saturating_duration_since(Instant::now())).ok())
            .find(|line| line.contains(words))
            .unwrap_or_else(|| panic!("the log never said {words:?}"))
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub(crate) fn exit(&mut self) -> ExitStatus {
        eventually("the process exits", || self.child.try_wait().unwrap())
    }

    pub(crate) fn open(&self) -> TcpStream {
        patient(TcpStream::connect(self.address).unwrap())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// `connect`, `serve` and a back end, with the tunnel up.
pub(crate) struct Rig {
    pub connect: Process,
    pub serve: Process,
    pub backend: TcpListener,
    pub home: Home,
}

impl Rig {
    pub(crate) fn new(class: &str) -> Self {
        Self::with(Home::new(), "--to {}", &format!("--class {class}"))
    }

    /// Its tunnel ends after 2 s of silence, not 6.
    pub(crate) fn impatient(class: &str) -> Self {
        let home = Home::new();
        let shaper = SHAPER.replace(" }", ", heartbeat = '330ms' }");
        fs::write(home.path("classes.toml"), shaper + CLASSES).unwrap();
        Self::with(home, "--to {}", &format!("--class {class}"))
    }

    /// With more options for each end. `{}` in the server's stands for the back end's address.
    pub(crate) fn with(home: Home, serve: &str, connect: &str) -> Self {
        let backend = backend();
        let options = serve.replace("{}", &backend.local_addr().unwrap().to_string());
        let serve = home.start(&format!("{SERVE} {options}"));
        let connect = home.connect(&serve, &format!("--key alice.key --config client.toml {connect}"));
        Self { connect, serve, backend, home }
    }

    pub(crate) fn on(host: &str, class: &str) -> Self {
        let home = Home::new();
        let backend = TcpListener::bind(format!("{host}:0")).unwrap();
        let to = backend.local_addr().unwrap().port();
        let serve = home.start(&format!(
            "serve --listen {host}:0 --to {host}:{to} --key alice.key --classes classes.toml"
        ));
        let port = serve.address.port();
        let connect = home
            .start(&format!("connect {host}:{port} --listen {host}:0 --key alice.key --class {class} -v"));
        connect.logs("top speed");
        Self { connect, serve, backend, home }
    }

    pub(crate) fn accept(&self) -> TcpStream {
        accept(&self.backend)
    }
}

pub(crate) fn backend() -> TcpListener {
    TcpListener::bind("127.0.0.1:0").unwrap()
}

pub(crate) fn accept(backend: &TcpListener) -> TcpStream {
    set_socket_timeout(backend, rustix::net::sockopt::Timeout::Recv, Some(PATIENCE)).unwrap();
    patient(backend.accept().unwrap().0)
}

pub(crate) fn patient(stream: TcpStream) -> TcpStream {
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.set_write_timeout(Some(PATIENCE)).unwrap();
    stream
}

pub(crate) fn eventually<T>(what: &str, mut check: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(found) = check() {
            return found;
        }
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(20));
    }
}

/// Bytes in which a shifted, repeated or missing cell shows.
pub(crate) fn pattern(len: usize) -> Vec<u8> {
    (0u32..).flat_map(u32::to_le_bytes).take(len).collect()
}

pub(crate) fn read_all(mut stream: &TcpStream) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    stream.read_to_end(&mut bytes).map(|_| bytes)
}

#[track_caller]
pub(crate) fn expect(mut stream: &TcpStream, expected: &[u8]) {
    let mut bytes = vec![0; expected.len()];
    stream.read_exact(&mut bytes).unwrap();
    assert!(bytes == expected, "the bytes differ");
}

#[track_caller]
pub(crate) fn expect_end(stream: &TcpStream, expected: &[u8]) {
    let bytes = read_all(stream).unwrap();
    assert_eq!(bytes.len(), expected.len());
    assert!(bytes == expected, "the bytes differ");
}

#[track_caller]
pub(crate) fn expect_reset(stream: &TcpStream) {
    let ending = read_all(stream).map(|bytes| bytes.len()).map_err(|error| error.kind());
    assert_eq!(ending, Err(io::ErrorKind::ConnectionReset));
}
