//! The client processes, and what they report.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::PathBuf;

use anyhow::{Result, anyhow, ensure};
use fastrand::Rng;
use pacer_hosted::Settings;
use pacer_rig::process::{Process, is_running, this_program};
use pacer_rig::scratch::Scratch;

use super::client::{Event, Job, Target};
use super::flow_check::FlowChecker;
use super::host::{EPOCH, Host, SLACK};
use super::{Plan, nanos};

const MIN_CLIENTS: usize = 4;
const MAX_TUNNELS_EACH: usize = 2500;

struct ClientProcess {
    process: Process,
    output: BufReader<File>,
    /// As much of a line as has been written.
    line: String,
    dialled: bool,
}

pub(super) struct ClientPool<'a> {
    scratch: &'a Scratch,
    plan: &'a Plan,
    start_file: PathBuf,
    rng: Rng,
    shares: Vec<Vec<Target>>,
    clients: Vec<ClientProcess>,
}

impl<'a> ClientPool<'a> {
    /// Spreads the plan's tunnels over the first `tenants`, and leaves them idle. The `extra` tunnels get a
    /// process of their own.
    pub(super) fn start(
        scratch: &'a Scratch,
        plan: &'a Plan,
        host: &Host<'_>,
        tenants: usize,
        extra: Vec<Target>,
    ) -> Result<Self> {
        let mut rng = Rng::with_seed(plan.seed);
        let mut target = |number| Target {
            number: Some(number),
            ..host.target(number % tenants, if rng.u8(..4) == 0 { "stream" } else { "default" })
        };
        let targets: Vec<_> = (0..plan.tunnels).map(&mut target).collect();
        let each = plan.tunnels.div_ceil(MIN_CLIENTS).min(MAX_TUNNELS_EACH);
        let mut shares: Vec<_> = targets.chunks(each).map(<[_]>::to_vec).collect();
        shares.extend(Some(extra).filter(|extra| !extra.is_empty()));
        let mut pool =
            Self { scratch, plan, start_file: scratch.path("go"), rng, shares, clients: Vec::new() };
        pool.clients = (0..pool.shares.len()).map(|index| pool.spawn(index)).collect::<Result<_>>()?;
        Ok(pool)
    }

    pub(super) fn len(&self) -> usize {
        self.clients.len()
    }

    pub(super) fn has_dialled(&self) -> bool {
        self.clients.iter().all(|client| client.dialled)
    }

    pub(super) fn start_flows(&self) -> Result<()> {
        Ok(fs::write(&self.start_file, "")?)
    }

    /// Kills one client, and starts another with the same tunnels.
    pub(super) fn kill(&mut self, index: usize, checker: &mut FlowChecker) -> Result<()> {
        self.collect(checker)?;
        self.clients[index].process.kill()?;
        self.clients[index].collect(checker)?;
        self.clients[index] = self.spawn(index)?;
        Ok(())
    }

    /// Gives the checker all that the clients have reported.
    pub(super) fn collect(&mut self, checker: &mut FlowChecker) -> Result<()> {
        self.clients.iter_mut().try_for_each(|client| {
            let running = is_running(client.process.id());
            client.collect(checker)?;
            ensure!(running, "a client has ended");
            Ok(())
        })
    }

    fn spawn(&mut self, index: usize) -> Result<ClientProcess> {
        let mut settings = Settings { realtime: false, ..Settings::client() };
        let engine = &mut settings.engine;
        engine.cell_size = pacer_engine::DEFAULT_CELL_SIZE;
        (engine.epoch, engine.batch_limit) = (nanos(EPOCH), self.plan.batch_limit);
        (engine.ack_delay, engine.guest_delay) = (nanos(EPOCH), nanos(SLACK));
        let (start_file, targets) = (self.start_file.clone(), self.shares[index].clone());
        let job = Job {
            seed: self.rng.u64(..),
            settings,
            flow_interval: self.plan.flow_interval,
            start_file,
            targets,
        };
        let mut command = this_program();
        command.args(["soak", "--client"]).arg(self.scratch.write("job.json", serde_json::to_vec(&job)?)?);
        let process = Process::spawn(self.scratch, "client", &mut command)?;
        let output = BufReader::new(File::open(process.log_path())?);
        Ok(ClientProcess { process, output, line: String::new(), dialled: false })
    }
}

impl ClientProcess {
    fn collect(&mut self, checker: &mut FlowChecker) -> Result<()> {
        while self.output.read_line(&mut self.line)? > 0 && self.line.ends_with('\n') {
            let line = std::mem::take(&mut self.line);
            let event = serde_json::from_str(&line).map_err(|_| anyhow!("a client says: {}", line.trim()))?;
            self.dialled |= matches!(event, Event::Dialled);
            checker.record(&event)?;
        }
        Ok(())
    }
}
