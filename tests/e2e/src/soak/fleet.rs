//! The client processes, and what they report.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::PathBuf;

use anyhow::{Result, anyhow, ensure};
use fastrand::Rng;
use pacer_hosted::Settings;
use pacer_rig::process::{Process, is_running, this_program};
use pacer_rig::scratch::Scratch;

use super::audit::Audit;
use super::client::{Event, Job, Target};
use super::host::{EPOCH, Host, SLACK};
use super::{Plan, nanos};

const LEAST_CLIENTS: usize = 4;
const MOST_TUNNELS_EACH: usize = 2500;

struct Member {
    process: Process,
    output: BufReader<File>,
    /// As much of a line as has been written.
    line: String,
    dialled: bool,
}

pub(super) struct Fleet<'a> {
    scratch: &'a Scratch,
    plan: &'a Plan,
    starter: PathBuf,
    rng: Rng,
    shares: Vec<Vec<Target>>,
    members: Vec<Member>,
}

impl<'a> Fleet<'a> {
    /// Spreads the plan's tunnels over the first `tenants`, and leaves them idle. `extra` get a process apart.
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
        let each = plan.tunnels.div_ceil(LEAST_CLIENTS).min(MOST_TUNNELS_EACH);
        let mut shares: Vec<_> = targets.chunks(each).map(<[_]>::to_vec).collect();
        shares.extend(Some(extra).filter(|extra| !extra.is_empty()));
        let mut fleet = Self { scratch, plan, starter: scratch.path("go"), rng, shares, members: Vec::new() };
        fleet.members = (0..fleet.shares.len()).map(|index| fleet.spawn(index)).collect::<Result<_>>()?;
        Ok(fleet)
    }

    pub(super) fn len(&self) -> usize {
        self.members.len()
    }

    pub(super) fn has_dialled(&self) -> bool {
        self.members.iter().all(|member| member.dialled)
    }

    pub(super) fn start_flows(&self) -> Result<()> {
        Ok(fs::write(&self.starter, "")?)
    }

    /// Kills one client, and starts another with the same tunnels.
    pub(super) fn kill(&mut self, index: usize, audit: &mut Audit) -> Result<()> {
        self.collect(audit)?;
        self.members[index].process.kill()?;
        self.members[index].collect(audit)?;
        self.members[index] = self.spawn(index)?;
        Ok(())
    }

    /// Gives the audit all that the clients have reported.
    pub(super) fn collect(&mut self, audit: &mut Audit) -> Result<()> {
        self.members.iter_mut().try_for_each(|member| {
            let running = is_running(member.process.id());
            member.collect(audit)?;
            ensure!(running, "a client has ended");
            Ok(())
        })
    }

    fn spawn(&mut self, index: usize) -> Result<Member> {
        let mut settings = Settings { realtime: false, ..Settings::client() };
        let engine = &mut settings.engine;
        engine.cell_size = pacer_engine::DEFAULT_CELL_SIZE;
        (engine.epoch, engine.batch_limit) = (nanos(EPOCH), self.plan.batch_limit);
        (engine.ack_delay, engine.guest_delay) = (nanos(EPOCH), nanos(SLACK));
        let (starter, targets) = (self.starter.clone(), self.shares[index].clone());
        let job = Job { seed: self.rng.u64(..), settings, rest: self.plan.rest, starter, targets };
        let mut command = this_program();
        command.args(["soak", "--client"]).arg(self.scratch.write("job.json", serde_json::to_vec(&job)?)?);
        let process = Process::spawn(self.scratch, "client", &mut command)?;
        let output = BufReader::new(File::open(process.log_path())?);
        Ok(Member { process, output, line: String::new(), dialled: false })
    }
}

impl Member {
    fn collect(&mut self, audit: &mut Audit) -> Result<()> {
        while self.output.read_line(&mut self.line)? > 0 && self.line.ends_with('\n') {
            let line = std::mem::take(&mut self.line);
            let event = serde_json::from_str(&line).map_err(|_| anyhow!("a client says: {}", line.trim()))?;
            self.dialled |= matches!(event, Event::Dialled);
            audit.record(&event)?;
        }
        Ok(())
    }
}
