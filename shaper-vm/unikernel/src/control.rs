//! The control core: key agreement, the supervisor's requests and the log. It sleeps between rounds.

use pacer_abi::{MICROS, MILLIS, Nanos};
use pacer_admin::{Message, Ready, Reply, Request};
use pacer_nic::Reset;

use crate::channel::Channel;
use crate::machine::date::Date;
use crate::machine::{entropy, hermit};
use crate::queues::{ControlRequest, LogEvent, Queues, put, take};

/// The sleep while a message is on its way through the serial port, which holds only 16 bytes.
const SHORT_SLEEP: Nanos = 100 * MICROS;
/// The rounds without a byte after which the port counts as quiet.
const QUIET_ROUNDS: u32 = 10;

/// The limits of the sleep at other times. Within them it is a quarter of `handshake_delay`.
const LEAST_SLEEP: Nanos = 250 * MICROS;
const LONGEST_SLEEP: Nanos = 5 * MILLIS;

pub(crate) fn run(mut channel: Channel, queues: &Queues, ready: &Ready) -> ! {
    let (mut sleep, mut quiet_rounds) = (LONGEST_SLEEP, 0_u32);
    // The id of the request that the transmitter has.
    let mut pending = None;
    let mut date = Date::default();
    loop {
        // Only those waiting now, or a flood of handshakes would keep the supervisor from being heard.
        for job in (0..queues.jobs.len()).map_while(|_| take(&queues.jobs)) {
            let mut fresh = [0; 32];
            entropy::fill(&mut fresh);
            put(&queues.outcomes, job.run_at(date.now(), fresh));
        }
        while let Some(event) = take(&queues.log_events) {
            log(&event);
        }

        if let Some(id) = pending {
            if let Some(reply) = take(&queues.replies) {
                channel.send(id, &reply);
                pending = None;
            }
        } else if let Some((id, request)) = next_request(&mut channel, ready) {
            if let ControlRequest::Configure(settings) = &request {
                sleep = (settings.engine.handshake_delay / 4).clamp(LEAST_SLEEP, LONGEST_SLEEP);
            }
            put(&queues.requests, request);
            pending = Some(id);
        }

        quiet_rounds = if channel.was_active() { 0 } else { quiet_rounds.saturating_add(1) };
        hermit::sleep(if quiet_rounds < QUIET_ROUNDS { SHORT_SLEEP } else { sleep });
    }
}

/// Answers what can be answered here, and returns a request that is for the transmitter.
fn next_request(channel: &mut Channel, ready: &Ready) -> Option<(u64, ControlRequest)> {
    let (id, reply) = match channel.poll()? {
        Ok(Message { id, body }) => match body {
            Request::Hello => (id, Reply::Ready(ready.clone())),
            Request::Configure(settings) => return Some((id, ControlRequest::Configure(settings))),
            Request::AddTenant(tenant) => return Some((id, ControlRequest::Add(tenant))),
            Request::RemoveTenant { region } => return Some((id, ControlRequest::Remove { region })),
            Request::Status => return Some((id, ControlRequest::Status)),
            Request::Drain => return Some((id, ControlRequest::Drain)),
        },
        Err(error) => (error.id()?, Reply::Refused(error.to_string())),
    };
    channel.send(id, &reply);
    None
}

fn log(event: &LogEvent) {
    match event {
        LogEvent::Configured { transmitters, halts } => {
            let waiting = if *halts { "halts between epochs" } else { "never halts" };
            match transmitters {
                1 => println!("configured: the transmitter {waiting}"),
                _ => println!(
                    "configured: each of {transmitters} transmitters has its own queue, and {waiting}"
                ),
            }
        }
        LogEvent::Added { region } => println!("region {region}: serving"),
        LogEvent::Removed { region } => println!("region {region}: vacant"),
        LogEvent::CutOff { region, fault } => {
            println!("warning: region {region}: the guest broke the interface and is cut off: {fault}");
        }
        LogEvent::SendFailed { error, total } => {
            println!("warning: cannot send, which counts as loss: {error}; {total} frames unsent so far");
        }
        LogEvent::NicReset { reset: Reset { cause, dropped, .. }, total } => {
            println!("warning: reset the NIC, as {cause}: {dropped} frames dropped, {total} unsent so far");
        }
        LogEvent::Shed { total } => {
            println!("warning: a flood: {total} frames for the busiest addresses dropped so far");
        }
        LogEvent::Link { up: true } => println!("the link is up"),
        LogEvent::Link { up: false } => println!("warning: the link is down"),
    }
}
