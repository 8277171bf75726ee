//! Flows in every tunnel, beside three bad tenants, while tenants come and go and processes are killed.
//!
//! The shaper and its supervisor are killed only in the first third. A restart would hide a leak, so memory
//! is judged after that, while all else goes on. Half of the honest tenants are otherwise left alone.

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

use super::audit::Audit;
use super::fleet::Fleet;
use super::host::Host;
use super::malicious::{Rogue, Vice};
use super::memory::{Holdings, check_flat};
use super::script::CLASSES;
use super::{Plan, now};

const GREEDY_CLASS: &str = "[class.default]\nsteady = true\nspacing = '100ns'\nup_spacing = '1s'\n";
const GREEDY_TUNNELS: usize = 3;
/// The longest time between two blows. A short run has them closer, so that it sees each kind.
const STEP: Duration = Duration::from_secs(3);
const LEAST_STEPS: u32 = 18;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Blow {
    KillServe,
    ReplaceByFile,
    ReplaceByCommand,
    KillClient,
    KillShaper,
    KillSupervisor,
}

/// Every blow of a run, in order.
fn blows(steps: usize, rng: &mut Rng) -> Vec<Blow> {
    use Blow::*;
    let mut round =
        [KillServe, KillServe, KillServe, ReplaceByFile, ReplaceByCommand, ReplaceByCommand, KillClient];
    let mut blows = Vec::new();
    while blows.len() < steps {
        rng.shuffle(&mut round);
        blows.extend(round);
    }
    blows.truncate(steps);
    blows[steps / 6] = KillSupervisor;
    blows[steps / 12] = KillShaper;
    blows[steps / 4] = KillShaper;
    blows
}

struct Run<'a> {
    fleet: Fleet<'a>,
    host: Host<'a>,
    audit: Audit,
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
    let [flood, noise] = [(Vice::Flood, flooder), (Vice::Corrupt, corrupter)].map(|(vice, tenant)| {
        Rogue::start(vice, host.socket(tenant), Key(host.target(tenant, "default").key), plan.seed)
    });
    let bad = [flooder, corrupter].into_iter().chain(repeat_n(greedy, GREEDY_TUNNELS));
    let bad = bad.map(|tenant| host.target(tenant, "default")).collect();
    let fleet = Fleet::start(scratch, plan, &host, honest, bad)?;
    let audit = Audit::new(honest, plan.tunnels, now());
    let mut run = Run { fleet, host, audit, honest, rng: Rng::with_seed(plan.seed) };
    run.fleet.start_flows()?;
    wait_until("every tunnel", || run.watch().map(|()| run.fleet.has_dialled()))?;

    let readings = run.endure(length)?;
    while !run.audit.has_recovered() {
        run.watch()?;
        sleep(Duration::from_millis(100));
    }
    println!("   {}", run.audit);

    let cells = run.host.admin.traffic(run.host.name(greedy), "cells_sent")?;
    let (commands, wrecks) = (flood.deeds(), noise.deeds());
    let deeds = format!("{commands} commands in a flood, {wrecks} sessions corrupted, {cells} greedy cells");
    ensure!(commands > 0 && wrecks > 0 && cells > 0, "a bad tenant did nothing: {deeds}");
    println!("   {deeds}");
    readings.iter().try_for_each(|(name, series)| check_flat(name, series).map(|text| println!("   {text}")))
}

impl Run<'_> {
    /// Deals the blows, and returns what the processes that were spared held meanwhile.
    fn endure(&mut self, length: Duration) -> Result<BTreeMap<&'static str, Vec<Holdings>>> {
        let (start, step) = (now(), STEP.min(length / LEAST_STEPS));
        let blows = blows(usize::try_from(length.as_millis() / step.as_millis())?, &mut self.rng);
        let (mut readings, mut dealt) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::<_, u32>::new());
        let (mut shaper, mut due, mut minute) = (self.host.admin.shaper_pid()?, start, 0);
        for (index, &blow) in blows.iter().enumerate() {
            due += step;
            sleep(due.saturating_sub(now()));
            self.watch()?;
            ensure!(self.host.admin.shaper_pid()? == shaper, "the shaper restarted, though nobody killed it");
            if 5 * index >= 2 * blows.len() {
                let (supervisor, serve) =
                    (self.host.supervisor_pid()?, self.host.serve_pid(self.honest - 1)?);
                for (name, pid) in
                    [("the shaper", shaper), ("the supervisor", supervisor), ("a guest", serve)]
                {
                    readings.entry(name).or_default().push(Holdings::of(pid)?);
                }
            }
            self.deal(blow)?;
            *dealt.entry(blow).or_default() += 1;
            if matches!(blow, Blow::KillShaper | Blow::KillSupervisor) {
                shaper = self.host.admin.shaper_pid()?;
            }
            if (due - start).as_secs() / 60 > minute {
                minute += 1;
                println!(
                    "   minute {minute}: {}; shaper at {} KiB",
                    self.audit,
                    Holdings::of(shaper)?.private
                );
            }
        }
        println!("   {dealt:?}");
        Ok(readings)
    }

    fn deal(&mut self, blow: Blow) -> Result<()> {
        let (start, tenant) = (now(), self.rng.usize(..self.honest / 2));
        let struck = match blow {
            Blow::KillClient => return self.fleet.kill(self.rng.usize(..self.fleet.len()), &mut self.audit),
            Blow::KillShaper => self.host.kill_shaper().map(|()| 0..self.honest)?,
            Blow::KillSupervisor => self.host.kill_supervisor().map(|()| 0..self.honest)?,
            Blow::KillServe | Blow::ReplaceByFile | Blow::ReplaceByCommand => {
                if blow == Blow::KillServe {
                    self.host.kill_serve(tenant)?;
                } else {
                    self.host.replace(tenant, blow == Blow::ReplaceByFile)?;
                }
                self.host.serve(once(tenant), CLASSES)?;
                tenant..tenant + 1
            }
        };
        self.audit.outage(struck, &(start..now()));
        Ok(())
    }

    fn watch(&mut self) -> Result<()> {
        self.host.check()?;
        self.fleet.collect(&mut self.audit)?;
        self.audit.check_progress(now())
    }
}
