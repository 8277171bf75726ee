//! A page load on the model of a steady tunnel. That times every page of a site in a class, with no waiting.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::time::Duration;

use pacer_abi::Nanos;
use pacer_schedule::{Link, Replay};

use crate::http::{self, CONNECTIONS};
use crate::page_load::PageLoad;
use crate::references::HEAD_BYTES;

/// A browser's request, without its target.
const REQUEST_BYTES: u64 = 700;
/// A tunnel's flows take turns. The model does so in parts of at least this size, and in at most so many for a response.
const LEAST_PART: u64 = HEAD_BYTES as u64;
const MAX_PARTS: u64 = 16;

/// A page load by a client that is some way off.
pub(crate) struct Visit<'a> {
    pub(crate) load: &'a PageLoad<'a>,
    pub(crate) round_trip: Nanos,
}

/// Times are the server's. What the client does shows there a round trip after the response that caused it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    /// The browser wants to send this request.
    Wanted(usize),
    /// The response to this request has its turn, with so many bytes sent.
    Turn(usize, u64),
    /// A connection has become free.
    Freed,
}

impl Replay for Visit<'_> {
    fn replay(&self, link: &mut Link) -> Nanos {
        let end = self.run(link, &[0], 0);
        self.run(link, &self.load.last, end + self.round_trip).max(end)
    }
}

impl Visit<'_> {
    /// Makes the requests `first`, from `start` on, and all that follow from them. Returns when the last response has left.
    fn run(&self, link: &mut Link, first: &[usize], start: Nanos) -> Nanos {
        let requests = &self.load.requests;
        let wanted = |link: &Link, place: usize, after: Nanos| {
            Reverse((after + link.pause(nanos(requests[place].pause)), Event::Wanted(place)))
        };
        let mut events: BinaryHeap<_> = first.iter().map(|&place| wanted(link, place, start)).collect();
        let (mut free, mut waiting, mut end) = (CONNECTIONS, VecDeque::new(), 0);
        while let Some(Reverse((now, event))) = events.pop() {
            match event {
                Event::Wanted(place) => waiting.push_back(place),
                Event::Freed => free += 1,
                Event::Turn(place, sent) => {
                    let request = &requests[place];
                    let size = request.resource.head_bytes + request.resource.body_bytes;
                    let part = if sent == 0 { LEAST_PART } else { LEAST_PART.max(size / MAX_PARTS) }
                        .min(size - sent);
                    end = link.down.send(now, part).max(end);
                    let seen = end + self.round_trip;
                    if sent == 0 {
                        events.extend(request.after_start.iter().map(|&next| wanted(link, next, seen)));
                    }
                    if sent + part < size {
                        events.push(Reverse((link.down.busy_until(), Event::Turn(place, sent + part))));
                    } else {
                        events.extend(request.after_end.iter().map(|&next| wanted(link, next, seen)));
                        events.push(Reverse((seen, Event::Freed)));
                    }
                }
            }
            while free > 0
                && let Some(place) = waiting.pop_front()
            {
                free -= 1;
                let resource = requests[place].resource;
                let arrived = link.up.send(now, REQUEST_BYTES + http::target(&resource.url).len() as u64);
                events.push(Reverse((arrived + link.pause(nanos(resource.wait)), Event::Turn(place, 0))));
            }
        }
        end
    }
}

/// Every time here is far below the 584 years that fit.
pub(crate) fn nanos(time: Duration) -> Nanos {
    time.as_nanos().try_into().unwrap_or(Nanos::MAX)
}

#[cfg(test)]
mod tests {
    use pacer_abi::{MICROS, MILLIS, Steady};
    use pacer_schedule::{Machine, SteadyClass};

    use super::*;
    use crate::references::Role;
    use crate::site::{Resource, Site};

    /// The milliseconds that a page with these objects takes, at 1 kB a millisecond and a round trip of 100 ms.
    fn time(page_bytes: u64, objects: &[(u64, Role)], machine: Machine) -> Nanos {
        let (mut site, paths) =
            (Site::default(), Vec::from_iter((0..objects.len()).map(|place| format!("/{place}"))));
        let references: Vec<_> =
            paths.iter().zip(objects).map(|(path, &(_, role))| (&**path, role)).collect();
        site.add(Resource::example("/page.html", page_bytes, &references));
        paths
            .iter()
            .zip(objects)
            .for_each(|(path, &(bytes, _))| site.add(Resource::example(path, bytes, &[])));
        let visit = Visit { load: &PageLoad::predicted(&site, &site.resources[0]), round_trip: 100 * MILLIS };
        SteadyClass::plain(Steady::new(MILLIS, MICROS), 1000).time(&visit, machine) / MILLIS
    }

    #[test]
    fn objects_of_the_head_overlap_the_page_and_the_others_wait() {
        let with = |role| time(500_000, &[(100_000, role)], Machine::Usual);
        assert_eq!([Role::Head, Role::Body, Role::Layout].map(with), [601, 762, 912]);
    }

    #[test]
    fn a_seventh_object_waits_for_a_connection_and_a_busy_browser_pauses_longer() {
        let with = |count, machine| time(0, &vec![(0, Role::Head); count], machine);
        assert_eq!(
            [with(6, Machine::Usual), with(7, Machine::Usual), with(6, Machine::Busy)],
            [162, 263, 272]
        );
    }
}
