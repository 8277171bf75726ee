//! Flows in every tunnel, beside three bad tenants, while tenants come and go and processes are killed.
//!
//! The shaper and its supervisor are killed only in the first third. A restart would hide a memory leak, so
//! memory is judged after that, while the other faults go on. Those hit only half of the honest tenants.

use std::collections::BTreeMap;
use std::iter::{once, repeat_n};
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, ensure};
use fastrand::Rng;
use pacer_abi::Key;
use pacer_rig::pacer::Pacer;
use pacer_rig::process::wait_until;
use pacer_rig::scratch::Scratch;

use super::client_pool::ClientPool;
use super::flow_check::FlowChecker;
use super::flow_data::CLASSES;
use super::host::Host;
use super::malicious::{MaliciousGuest, Misbehaviour};
use super::memory::{ResourceUsage, check_flat};
use super::{Plan, now};

const GREEDY_CLASS: &str = "[class.default]\nsteady = true\nspacing = '100ns'\nup_spacing = '1s'\n";
const GREEDY_TUNNELS: usize = 3;
/// The longest time between two faults. A short run has them closer, so that it sees each kind.
const STEP: Duration = Duration::from_secs(3);
const MIN_STEPS: u32 = 18;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    KillServe,
    ReplaceByFile,
    ReplaceByCommand,
    KillClient,
    KillShaper,
    KillSupervisor,
}

/// Every fault of a run, in order.
fn faults(steps: usize, rng: &mut Rng) -> Vec<Fault> {
    use Fault::*;
    let mut round =
        [KillServe, KillServe, KillServe, ReplaceByFile, ReplaceByCommand, ReplaceByCommand, KillClient];
    let mut faults = Vec::new();
    while faults.len() < steps {
        rng.shuffle(&mut round);
        faults.extend(round);
    }
    faults.truncate(steps);
    faults[steps / 6] = KillSupervisor;
    faults[steps / 12] = KillShaper;
    faults[steps / 4] = KillShaper;
    faults
}

struct Run<'a> {
    pool: ClientPool<'a>,
    host: Host<'a>,
    checker: FlowChecker,
    honest: usize,
    rng: Rng,
}

pub(super) fn run(pacer: &Pacer, scratch: &Scratch, plan: &Plan, length: Duration) -> Result<()> {
    println!(
        "   {} tenants and {} tunnels for {length:?}, with seed {}",
        plan.tenants, plan.tunnels, plan.seed
    );
    let honest = plan.tenants - 3;
    let (flooder, corrupter, greedy) = (honest, honest + 1, honest + 2);
    let mut host = Host::start(pacer, scratch, plan)?;
    host.serve(0..honest, CLASSES)?;
    host.serve(once(greedy), GREEDY_CLASS)?;
    let [flood, noise] =
        [(Misbehaviour::Flood, flooder), (Misbehaviour::Corrupt, corrupter)].map(|(misbehaviour, tenant)| {
            MaliciousGuest::start(
                misbehaviour,
                host.socket(tenant),
                Key(host.target(tenant, "default").key),
                plan.seed,
            )
        });
    let bad = [flooder, corrupter].into_iter().chain(repeat_n(greedy, GREEDY_TUNNELS));
    let bad = bad.map(|tenant| host.target(tenant, "default")).collect();
    let pool = ClientPool::start(scratch, plan, &host, honest, bad)?;
    let checker = FlowChecker::new(honest, plan.tunnels, now());
    let mut run = Run { pool, host, checker, honest, rng: Rng::with_seed(plan.seed) };
    run.pool.start_flows()?;
    wait_until("every tunnel", || run.check().map(|()| run.pool.has_dialled()))?;

    let readings = run.inject_faults(length)?;
    while !run.checker.has_recovered() {
        run.check()?;
        sleep(Duration::from_millis(100));
    }
    println!("   {}", run.checker);

    let cells = run.host.admin.traffic(run.host.name(greedy), "cells_sent")?;
    let (commands, corrupted) = (flood.successes(), noise.successes());
    let summary =
        format!("{commands} commands in a flood, {corrupted} sessions corrupted, {cells} greedy cells");
    ensure!(commands > 0 && corrupted > 0 && cells > 0, "a bad tenant did nothing: {summary}");
    println!("   {summary}");
    readings.iter().try_for_each(|(name, series)| check_flat(name, series).map(|text| println!("   {text}")))
}

impl Run<'_> {
    /// Injects the faults, and returns the resource usage over time of the processes that were not killed.
    fn inject_faults(&mut self, length: Duration) -> Result<BTreeMap<&'static str, Vec<ResourceUsage>>> {
        let (start, step) = (now(), STEP.min(length / MIN_STEPS));
        let faults = faults(usize::try_from(length.as_millis() / step.as_millis())?, &mut self.rng);
        let (mut readings, mut injected) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::<_, u32>::new());
        let (mut shaper, mut due, mut minute) = (self.host.admin.shaper_pid()?, start, 0);
        for (index, &fault) in faults.iter().enumerate() {
            due += step;
            sleep(due.saturating_sub(now()));
            self.check()?;
            ensure!(self.host.admin.shaper_pid()? == shaper, "the shaper restarted, though nobody killed it");
            if 5 * index >= 2 * faults.len() {
                let (supervisor, serve) =
                    (self.host.supervisor_pid()?, self.host.serve_pid(self.honest - 1)?);
                for (name, pid) in
                    [("the shaper", shaper), ("the supervisor", supervisor), ("a guest", serve)]
                {
                    readings.entry(name).or_default().push(ResourceUsage::of(pid)?);
                }
            }
            self.inject(fault)?;
            *injected.entry(fault).or_default() += 1;
            if matches!(fault, Fault::KillShaper | Fault::KillSupervisor) {
                shaper = self.host.admin.shaper_pid()?;
            }
            if (due - start).as_secs() / 60 > minute {
                minute += 1;
                println!(
                    "   minute {minute}: {}; shaper at {} KiB",
                    self.checker,
                    ResourceUsage::of(shaper)?.private
                );
            }
        }
        println!("   {injected:?}");
        Ok(readings)
    }

    fn inject(&mut self, fault: Fault) -> Result<()> {
        let (start, tenant) = (now(), self.rng.usize(..self.honest / 2));
        let affected = match fault {
            Fault::KillClient => return self.pool.kill(self.rng.usize(..self.pool.len()), &mut self.checker),
            Fault::KillShaper => self.host.kill_shaper().map(|()| 0..self.honest)?,
            Fault::KillSupervisor => self.host.kill_supervisor().map(|()| 0..self.honest)?,
            Fault::KillServe | Fault::ReplaceByFile | Fault::ReplaceByCommand => {
                if fault == Fault::KillServe {
                    self.host.kill_serve(tenant)?;
                } else {
                    self.host.replace(tenant, fault == Fault::ReplaceByFile)?;
                }
                self.host.serve(once(tenant), CLASSES)?;
                tenant..tenant + 1
            }
        };
        self.checker.record_outage(affected, &(start..now()));
        Ok(())
    }

    fn check(&mut self) -> Result<()> {
        self.host.check()?;
        self.pool.collect(&mut self.checker)?;
        self.checker.check_progress(now())
    }
}
