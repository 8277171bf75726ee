//! What the shaper spends on some tunnels, and on ten times as many that each do the same.

use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, ensure};
use pacer_rig::pacer::Pacer;
use pacer_rig::process::cpu_time;
use pacer_rig::scratch::Scratch;

use super::client_pool::ClientPool;
use super::flow_check::FlowChecker;
use super::flow_data::CLASSES;
use super::host::Host;
use super::memory::ResourceUsage;
use super::{Plan, now};

const FACTOR: usize = 10;
/// The factor by which the cost of a tunnel or a cell may grow, since caches overflow and tables double.
const TOLERANCE: f64 = 1.5;
const WINDOW: Duration = Duration::from_secs(20);

struct Cost {
    /// Bytes of private memory that a tunnel adds, before any flow and then under load.
    idle: f64,
    busy: f64,
    /// Processor time for each cell sent or received, with all else that the shaper does shared among them.
    cell: Duration,
}

pub(super) fn run(pacer: &Pacer, plan: &Plan) -> Result<()> {
    let (flow_interval, heartbeat) = (Duration::from_secs(60), Duration::from_secs(5));
    let cost = |tunnels| {
        let plan = Plan { tunnels, flow_interval, heartbeat, batch_limit: 1024, ..plan.clone() };
        Scratch::with(|scratch| measure(pacer, scratch, &plan))
    };
    let (few, many) = (cost(plan.tunnels)?, cost(FACTOR * plan.tunnels)?);
    let ratios = [many.idle / few.idle, many.busy / few.busy, many.cell.div_duration_f64(few.cell)];
    let [idle, busy, cell] = ratios;
    println!(
        "   at {FACTOR} times the tunnels: {idle:.2} times the memory for each idle one, {busy:.2} for each \
         busy one, and {cell:.2} times the processor time for a cell"
    );
    ensure!(ratios.iter().all(|&ratio| ratio <= TOLERANCE), "a cost grew faster than the job");
    Ok(())
}

fn measure(pacer: &Pacer, scratch: &Scratch, plan: &Plan) -> Result<Cost> {
    let mut host = Host::start(pacer, scratch, plan)?;
    host.serve(0..plan.tenants, CLASSES)?;
    let shaper = host.admin.shaper_pid()?;
    let empty = ResourceUsage::of(shaper)?;
    let each = |usage: ResourceUsage| {
        usage.private.saturating_sub(empty.private) as f64 * 1024.0 / plan.tunnels as f64
    };

    let mut checker = FlowChecker::new(plan.tenants, plan.tunnels, now());
    let mut pool = ClientPool::start(scratch, plan, &host, plan.tenants, Vec::new())?;
    while !pool.has_dialled() {
        sleep(Duration::from_millis(200));
        pool.collect(&mut checker)?;
        checker.check_progress(now())?;
    }
    sleep(plan.heartbeat);
    let idle = each(ResourceUsage::of(shaper)?);

    pool.start_flows()?;
    sleep(WINDOW / 4);
    let (cells_before, time_before) = (cells(&host)?, cpu_time(shaper)?);
    sleep(WINDOW);
    let (cells, time) = (cells(&host)? - cells_before, cpu_time(shaper)? - time_before);
    let loaded = ResourceUsage::of(shaper)?;
    pool.collect(&mut checker)?;
    host.check()?;
    ensure!(checker.whole > 0 && cells > 0, "no flow ran");

    let cost = Cost { idle, busy: each(loaded), cell: time / u32::try_from(cells)? };
    println!(
        "   {} tunnels: {} KiB private and {} KiB of regions; {:.0} bytes for each idle tunnel and {:.0} for \
         each busy one; {:.1?} for each of {cells} cells; {checker}",
        plan.tunnels, loaded.private, loaded.shared, cost.idle, cost.busy, cost.cell
    );
    Ok(cost)
}

fn cells(host: &Host<'_>) -> Result<u64> {
    Ok((host.admin.tenants()?.iter())
        .flat_map(|it| ["cells_sent", "cells_received"].map(|name| it["traffic"][name].as_u64()))
        .flatten()
        .sum())
}
