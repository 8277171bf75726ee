//! Three replicas behind an nftables balancer, and 200 busy clients.
//!
//! The test is one run on a clean link. `cargo xtask bench replicas` adds a lossy path, and a control that does not drain.

mod crowd;
mod service;

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use pacer_build::tools::{self, CONNTRACK, ETHTOOL, IP, NFT, NSENTER};
use pacer_config::key::{self, KeyFile};
use pacer_rig::netns::Link;
use pacer_rig::pacer::Pacer;
use pacer_rig::path::Path;
use pacer_rig::scratch::Scratch;
use pacer_rig::stats::median;

use self::crowd::{Crowd, Request};
use self::service::{Replica, Service};

const REPLICAS: usize = 3;
const DRAIN: &str = "25s";

/// Fails if a tool or a privilege is missing.
pub fn require() -> Result<()> {
    tools::require(&[CONNTRACK, ETHTOOL, IP, NFT, NSENTER]).and_then(|()| pacer_rig::require_root())
}

pub(super) fn test(pacer: &Pacer) -> Result<()> {
    run(pacer, Link::new()?, DRAIN, Run::check)
}

/// `cargo xtask bench replicas`.
pub fn bench(pacer: &Pacer) -> Result<()> {
    println!("== a clean link");
    test(pacer)?;
    let path = Path { bottleneck: None, ..Path::MOBILE };
    println!("== {path}");
    run(pacer, Link::over(path)?, DRAIN, Run::check)?;
    println!("== the control: no drain");
    run(pacer, Link::new()?, "0s", |run| {
        ensure!(run.check().is_err(), "nothing failed without a drain either");
        Ok(())
    })
}

/// When a stage began, and the replica whose clients it may cost a request.
#[derive(Clone, Copy)]
struct Stage {
    name: &'static str,
    began: Instant,
    victim: Option<u8>,
}

struct Run {
    stages: Vec<Stage>,
    histories: Vec<Vec<Request>>,
    /// What the back ends were asked.
    requests: Vec<String>,
}

fn run(pacer: &Pacer, link: Link, drain: &str, judge: fn(&Run) -> Result<()>) -> Result<()> {
    Scratch::with(|scratch| {
        let (issuer, path) = (key::generate_server()?, scratch.path("server.key"));
        key::save_any(&path, &KeyFile::Server(issuer))?;
        let mut service = Service::new(pacer, scratch, &link.server, path)?;
        let mut ready = (0..REPLICAS).map(|_| service.start(drain)).collect::<Result<Vec<_>>>()?;
        service.route(&ready)?;
        let (stages, histories) = Crowd::with(pacer, scratch, (&link.client, &issuer), |crowd| {
            let mut stages = Vec::new();
            let mut begin = |name, victim: Option<&Replica>| {
                stages.push(Stage { name, began: Instant::now(), victim: victim.map(|it| it.number) });
            };
            begin("a rolling restart", None);
            for _ in 0..REPLICAS {
                ready.push(service.start(drain)?);
                service.route(&ready)?;
                // The balancer hears of it only after the signal.
                let mut old = ready.remove(0);
                old.terminate()?;
                service.route(&ready)?;
                old.wait()?;
            }
            crowd.wait_until_served()?;

            begin("clients moved to other replicas", Some(&ready[0]));
            service.route(&ready[1..])?;
            service.forget(&ready[0])?;
            crowd.wait_until_served()?;

            // The balancer never hears of this one.
            begin("a killed replica", Some(&ready[1]));
            service.route(&ready)?;
            ready[1].kill()?;
            crowd.wait_until_served().and(Ok(stages))
        })?;
        let requests = service.requests.lock().expect("no thread panics with this lock").clone();
        judge(&Run { stages, histories, requests })
    })
}

impl Run {
    /// Prints each stage's figures. No request may have been acted on twice, or have failed at a replica that was spared.
    fn check(&self) -> Result<()> {
        let mut verdict = Ok(());
        for (index, stage) in self.stages.iter().enumerate() {
            let end = self.stages.get(index + 1).map_or_else(Instant::now, |next| next.began);
            verdict = verdict.and(self.check_stage(stage, end));
        }
        let repeats = self.requests.len() - self.requests.iter().collect::<BTreeSet<_>>().len();
        println!("   {repeats} of {} requests reached a back end twice", self.requests.len());
        ensure!(repeats == 0, "requests were repeated");
        verdict
    }

    fn check_stage(&self, stage: &Stage, end: Instant) -> Result<()> {
        let (mut times, mut failed, mut bystanders, mut outages) = (Vec::new(), 0, Vec::new(), Vec::new());
        for (client, history) in self.histories.iter().enumerate() {
            let (before, rest) = history.split_at(history.partition_point(|it| it.ended < stage.began));
            let during = &rest[..rest.partition_point(|it| it.ended < end)];
            let is_victim = before.iter().rev().find_map(|it| it.outcome.ok()) == stage.victim;
            let failures = during.iter().filter(|it| it.outcome.is_err()).count();
            failed += failures;
            bystanders.extend(during.iter().filter(|_| !is_victim).filter_map(|it| {
                let [began, ended] =
                    [it.began, it.ended].map(|time| time.saturating_duration_since(stage.began));
                Some(format!("client{client}, from {began:.2?} to {ended:.2?}: {:?}", it.outcome.err()?))
            }));
            times.extend(during.iter().filter(|it| it.outcome.is_ok()).map(|it| it.ended - it.began));
            let is_elsewhere = |it: &&Request| it.outcome.is_ok_and(|replica| Some(replica) != stage.victim);
            outages.extend(
                during.iter().filter(|_| is_victim).find(is_elsewhere).map(|it| it.ended - stage.began),
            );
        }
        let spread = |times: &[Duration]| {
            let most = times.iter().max()?;
            Some(format!(
                "{:.2} s (at most {:.2})",
                median(times.iter().copied()).as_secs_f64(),
                most.as_secs_f64()
            ))
        };
        let took = spread(&times).context("no request was answered")?;
        println!("   {}: {} requests took {took}, and {failed} failed", stage.name, times.len());
        if stage.victim.is_some() {
            // The first answer took as long as any other does.
            let usual = median(times.iter().copied());
            outages.iter_mut().for_each(|outage| *outage = outage.saturating_sub(usual));
            let outage = spread(&outages).context("the replica had no clients")?;
            println!("     its {} clients were served again after {outage}", outages.len());
        }
        ensure!(
            bystanders.is_empty(),
            "{}: requests failed that should not have: {bystanders:?}",
            stage.name
        );
        Ok(())
    }
}
