//! `serve --hold`: predictive mitigation of all that a back end's own clients can time.

mod alarm;
mod fit;
mod gate;
mod pump;
mod rule;
#[cfg(test)]
mod tests;

use std::io;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use pacer_abi::{Class, Entry, Name, Nanos};
use pacer_timing::mitigation::{Bits, Mitigator, Penalty, RequestType};
use pacer_user::Stream;
use rustix::net::sockopt::set_socket_linger;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::Instant;
use tracing::{info, warn};

use self::alarm::Alarm;
use self::fit::Doubt;
pub(crate) use self::gate::Gate;
pub(crate) use self::pump::{Protocol, Raw};
use self::rule::{Rule, Scope};

/// The most bytes that a flow holds in each direction, but for one read.
const BUFFER: usize = 1 << 20;

#[derive(clap::Args)]
#[group(id = "holding", requires = "hold", conflicts_with = "allow")]
pub(crate) struct Args {
    /// Hold each response for this long, then for the next step or twice as long once one has taken longer;
    /// with --http, repeat it for a class or a path prefix
    #[arg(long, value_name = "[CLASS=|/PREFIX=]TIME[,TIME...]")]
    hold: Vec<Rule>,
    /// Whom a misprediction slows: local, global or grace:N [default: grace:5]
    #[arg(long, value_name = "POLICY", value_parser = rule::penalty)]
    hold_penalty: Option<Penalty>,
    /// Predictions stop growing once they reach this [default: 10s]
    #[arg(long, value_name = "TIME", value_parser = rule::time)]
    hold_limit: Option<Nanos>,
}

/// The predictions that all flows share.
pub(crate) struct Hold {
    /// What each request type covers. The first is [`Scope::Rest`].
    scopes: Vec<Scope>,
    pub doubts: Vec<Doubt>,
    limit: Nanos,
    origin: Instant,
    state: Mutex<State>,
}

struct State {
    mitigator: Mitigator<Vec<RequestType>>,
    /// Times that a client may have seen how far a back end had got with a response.
    splits: u64,
}

impl Hold {
    /// `None` without `--hold`.
    pub(crate) fn new(args: &Args, classes: &[Class], is_http: bool) -> Result<Option<Self>> {
        if args.hold.is_empty() {
            return Ok(None);
        }
        let limit = args.hold_limit.unwrap_or(10_000_000_000);
        let rest = args.hold.iter().find(|rule| rule.scope == Scope::Rest);
        let rest =
            rest.context("no --hold covers the other requests; add a plain one, such as --hold 50ms")?;
        let mut rules = vec![rest.clone()];
        for (index, rule @ Rule { scope, steps }) in args.hold.iter().enumerate() {
            let is_new = args.hold[..index].iter().all(|earlier| earlier.scope != *scope);
            ensure!(is_new, "--hold is given twice for {scope}; remove one");
            ensure!(steps.at(0) <= limit, "--hold for {scope} starts above --hold-limit; raise that");
            if let Scope::Class(name) = scope {
                let is_offered = classes.iter().any(|class| class.name == *name);
                ensure!(is_offered, "--hold names {scope}, which --classes lacks; correct the name");
            }
            if *scope != Scope::Rest {
                ensure!(is_http, "--hold for {scope} needs --http or --map: raw TCP has one request type");
                rules.push(rule.clone());
            }
        }
        for scope in classes.iter().filter(|_| is_http).map(|class| Scope::Class(class.name)) {
            if args.hold.iter().all(|rule| rule.scope != scope) {
                rules.push(Rule { scope, steps: rest.steps });
            }
        }
        let doubts = fit::check(&rules, limit, classes, is_http)?;
        for Doubt { text, fix } in &doubts {
            warn!("{text}; {fix}");
        }
        let types = rules.iter().map(|rule| rule.steps.into()).collect();
        let mitigator = Mitigator::new(types, args.hold_penalty.unwrap_or(Penalty::Grace(5)), limit);
        info!(
            "holding responses; M requests within {:?} each leak at most {}·log2(M + 1) bits by their time",
            Duration::from_nanos(limit),
            mitigator.most_epochs()
        );
        let scopes = rules.into_iter().map(|rule| rule.scope).collect();
        Ok(Some(Self {
            scopes,
            doubts,
            limit,
            origin: Instant::now(),
            state: Mutex::new(State { mitigator, splits: 0 }),
        }))
    }

    /// A request's type: that of the longest prefix of its path, or else of its class.
    pub(crate) fn kind(&self, path: &[u8], class: Option<Name>) -> usize {
        let fit = |scope: &Scope| match scope {
            Scope::Rest => Some(0),
            Scope::Class(name) => (Some(*name) == class).then_some(1),
            Scope::Prefix(prefix) => path.starts_with(prefix.as_bytes()).then_some(1 + prefix.len()),
        };
        (0..self.scopes.len()).max_by_key(|&kind| fit(&self.scopes[kind])).unwrap_or(0)
    }

    /// The ledger's entry for mispredictions.
    pub(crate) fn leaked(&self) -> Entry {
        let State { mitigator, splits } = &*self.state();
        let bits = Bits::parallel([mitigator.leaked(), Bits::of_epochs(*splits, BUFFER as u64 - 1)]);
        Entry { count: mitigator.mispredictions(), bits: bits.ceil() }
    }

    /// Like [`crate::relay::relay_through`], but nothing of the back end reaches `flow` before it is due.
    pub(crate) async fn relay(
        &self,
        connect: impl Future<Output = io::Result<TcpStream>>,
        flow: &Stream,
        flow_in: impl AsyncRead + Unpin,
        flow_out: impl AsyncWrite + Unpin,
        protocol: impl Protocol,
    ) -> io::Result<()> {
        flow.set_abort_on_drop(true);
        let alarm =
            Alarm::new().inspect_err(|error| warn!("reset a flow: cannot make its timer: {error}"))?;
        let gate = Gate::new(self, self.kind(b"", flow.tunnel().map(|tunnel| tunnel.class.name)));
        let upload = tokio::select! {
            biased;
            ending = pump::run(gate, protocol, connect, flow_in, flow_out, |at| alarm.until(at)) => ending?,
            error = flow.failed() => return Err(error),
        };
        match upload {
            // The stream is whole, so a close must let the kernel finish sending it.
            Ok(tcp) => set_socket_linger(&tcp, None)?,
            // What the back end sent before it closed is owed to the client, ahead of the reset.
            Err(error) => {
                return crate::relay::while_discarding(flow, flow.delivered()).await.and(Err(error));
            }
        }
        flow.set_abort_on_drop(false);
        Ok(())
    }

    fn now(&self) -> Nanos {
        self.origin.elapsed().as_nanos().try_into().unwrap_or(Nanos::MAX)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
