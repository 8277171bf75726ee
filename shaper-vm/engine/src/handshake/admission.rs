//! What a server does for a client that has proved its credential.

use pacer_abi::{Denial, Limit, SECONDS};
use pacer_plan::{Instant, KeyId, Room};

use super::credential::{Proved, Purpose, Renewal};
use super::session::{Bearer, Session};
use super::terms::Reply;
use super::{EntryId, Handshakes, Stage};
use crate::directory::Directory;

/// How far a hello's time may be from the server's, in seconds. Kerberos allows clocks as much.
const MAX_SKEW: u64 = 300;

impl Handshakes {
    /// Answers the hello, or drops it if it may be a replay.
    pub(super) fn decide(
        &mut self,
        id: EntryId,
        proved: Proved,
        directory: &Directory,
        room: impl FnOnce(KeyId) -> Option<Room>,
    ) {
        let Some(Stage::Answering(attempt)) = self.table.get(id) else { return };
        let (peer, reply_at, holder) = (attempt.peer(), attempt.reply_at, Some(proved.bearer.holder()));
        if proved.read.abs_diff(proved.written) > MAX_SKEW {
            self.count_refusal(Limit::Stale, peer, holder);
            return self.drop_attempt(id);
        }
        let lifetime = proved.bearer.claims.expires.saturating_sub(proved.read).saturating_mul(SECONDS);
        let bearer = Bearer { expiry: Instant(reply_at.0.saturating_add(lifetime)), ..proved.bearer };
        let denial = match (directory.admits(&bearer), lifetime) {
            (false, _) => Some((Denial::Revoked, Limit::Revoked)),
            (true, 0) => Some((Denial::Expired, Limit::Expired)),
            (true, _) => None,
        };
        let parameters = self.server_parameters(id, reply_at);
        let refusal = |refusal| proved.welcome.close(&Reply::new(&Err(refusal), &parameters), 0, [0; 2]);

        match (proved.purpose, denial) {
            (purpose, Some((denial, limit))) => {
                if let Purpose::Renew(renewal, _) = purpose {
                    // It ends the tunnel, by correcting its expiry.
                    self.take_renewal(&renewal, bearer);
                }
                self.count_refusal(limit, peer, holder);
                self.refuse(id, refusal(denial.into()));
            }
            (Purpose::Renew(renewal, chains), None) => match self.take_renewal(&renewal, bearer) {
                Some(session) => {
                    let generations = session.keys.offer(&chains);
                    self.accept(id, proved.welcome.close(&Reply::BLANK, 0, generations), bearer.id, None);
                }
                None => self.drop_attempt(id),
            },
            (Purpose::Start(mut session), None) => {
                // A server that drains sends no refusal, so that the client's next hello finds the next shaper at once.
                let Some(room) = room(bearer.id).map(|room| self.room_left(room)) else {
                    return self.drop_attempt(id);
                };
                match proved.request.answer(directory, &parameters, room) {
                    Ok(terms) => {
                        let Session { cell_size, protection, .. } = session.get_mut();
                        *cell_size = terms.cell_size;
                        protection.iter_mut().for_each(|protection| protection.bearer = Some(bearer));
                        let reply = Reply::new(&Ok(terms), &parameters);
                        let welcome = proved.welcome.close(&reply, parameters.header_key, [0; 2]);
                        self.accept(id, welcome, bearer.id, Some((terms, session)));
                    }
                    Err(why) => {
                        self.log_if_full(why, room.tunnel.and(room.lane), peer, holder);
                        self.refuse(id, refusal(why));
                    }
                }
            }
        }
    }

    /// Records a renewal in the tunnel that it names, and returns that, unless it is another's or has had a later one.
    fn take_renewal(&mut self, renewal: &Renewal, bearer: Bearer) -> Option<&mut Session> {
        let (_, session) = self.table.keys(self.table.by_wire_id(renewal.wire_id)?)?;
        let protection = session.protection.as_mut().filter(|protection| {
            protection.token == renewal.token
                && protection.renewals < renewal.number
                && protection
                    .bearer
                    .is_some_and(|first| (first.claims, first.issuer) == (bearer.claims, bearer.issuer))
        })?;
        protection.renewals = renewal.number;
        // The shaper's clock stands still while its machine is suspended.
        protection.bearer.iter_mut().for_each(|first| first.expiry = bearer.expiry);
        Some(session)
    }
}
