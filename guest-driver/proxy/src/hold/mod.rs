//! `serve --hold`: predictive mitigation of every event of a back end that its own clients could time.

mod check;
pub(crate) mod predictor;
pub(crate) mod pump;
mod queue;
mod rule;
mod timer;

use std::io;

use pacer_user::Stream;
use tokio::io::{AsyncRead, AsyncWrite};
use tracing::warn;

pub use self::check::HoldWarning;
pub use self::predictor::Hold;
pub(crate) use self::pump::{Protocol, RawTcp};
pub(crate) use self::queue::HoldQueue;
pub use self::rule::HoldRule;
use self::timer::Timer;
use crate::connection::Connection;
use crate::relay::while_discarding;

/// Like [`crate::relay::relay_through`], but nothing of the back end reaches `flow` before it is due.
pub(crate) async fn relay(
    hold: &Hold,
    connect: impl Future<Output = io::Result<Connection>>,
    flow: &Stream,
    flow_in: impl AsyncRead + Unpin,
    flow_out: impl AsyncWrite + Unpin,
    protocol: impl Protocol,
) -> io::Result<()> {
    let timer = Timer::new().inspect_err(|error| warn!("reset a flow: cannot make its timer: {error}"))?;
    let queue = HoldQueue::new(hold, hold.request_type(b"", flow.tunnel().map(|tunnel| tunnel.class.name)));
    let upload = tokio::select! {
        biased;
        ending = pump::run(queue, protocol, connect, flow_in, flow_out, |at| timer.sleep_until(at)) => ending?,
        error = flow.failed() => return Err(error),
    };
    if let Err(error) = upload {
        // Deliver what the back end sent before it closed, and only then reset the flow.
        return while_discarding(flow, flow.delivered()).await.and(Err(error));
    }
    flow.set_abort_on_drop(false);
    Ok(())
}
