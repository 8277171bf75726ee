//! Gets an exchange for each client's flow that needs one.
//!
//! Usually the guest asks the shaper for it. In an anchored class the shaper starts exchanges by itself, and a flow
//! claims the oldest whose request slots have not begun. The guest then asks for nothing, so the wire shows neither
//! when nor how often it calls its back end.

use pacer_abi::word::join;
use pacer_abi::{Command, Exchange, Schedule};

use crate::flow::Flows;
use crate::{ALL, Context, FlowIndex, Outcome, Region, ShaperLink, Skip, Storage};

/// Serves the flows that need an exchange, as far as the ring of commands has room.
pub(crate) fn request_exchanges<S: Storage>(
    shaper: &mut ShaperLink<impl Region>,
    flows: &mut Flows<S>,
    cx: &mut Context<S>,
) -> Outcome {
    let mut next = flows.queues.awaiting_exchange.first(ALL);
    while let Some(index) = next {
        next = flows.queues.awaiting_exchange.after(index);
        let flow = flows.get(index)?;
        let tunnel = flow.tunnel(&cx.tunnels).ok_or(Skip::Bug)?;
        if let Schedule::Exchange(class @ Exchange { anchored: Some(_), .. }) = tunnel.up.class.schedule {
            claim_lane(index, &class, flows, cx)?;
        } else {
            let open = Command::Open { tunnel: tunnel.up.tunnel, token: join(flow.id.serial, index.0) };
            shaper.send(&open, &mut cx.clock)?;
            flows.set_requested(index)?;
        }
    }
    Ok(())
}

/// Gives a flow an unclaimed lane if there is one. The flow fails if it has none by the time that the next anchored
/// exchange would have started.
fn claim_lane<S: Storage>(
    index: FlowIndex,
    class: &Exchange,
    flows: &mut Flows<S>,
    cx: &mut Context<S>,
) -> Outcome {
    let (flow, now) = (flows.get(index)?, cx.clock.now);
    let (tunnel, calls) = flow.tunnel(&cx.tunnels).zip(class.anchored).ok_or(Skip::Bug)?;
    let healthy = flow.failure.is_none();
    while healthy && let Some(lane) = cx.lanes.unclaimed.pop(tunnel.index()) {
        if now <= cx.lanes.get(lane).ok_or(Skip::Bug)?.since.plus(class.request_delay) {
            return flows.edit(index, cx)?.start_request(lane, class);
        }
    }
    let deadline = now.plus(calls.spacing).plus(class.request_delay).plus(tunnel.up.guest_delay);
    match flows.call_deadline(index, deadline)? {
        deadline if healthy && now < deadline => cx.clock.poll_by(deadline),
        _ => flows.edit(index, cx)?.on_uncalled(),
    }
    Ok(())
}
