//! Makes a supervisor's tenants those that are assigned to it.
//!
//! Each run starts from what the supervisor says that it has, so it does not matter where an earlier one stopped.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::{Duration, Instant};

use anyhow::Result;
use toml::Table;
use tracing::{info, warn};

use super::supervisor::{Live, Refusal, Supervisor};
use crate::resource::{Assignment, Id, Outcome, Revision};

/// The pause before refused settings are tried again doubles from the first of these to the second.
const PAUSES: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(60)];

#[derive(Default)]
pub(super) struct Reconciler {
    refused: HashMap<(Id, Revision), Refused>,
    /// Those that could not be removed, which has been logged.
    stuck: HashSet<Id>,
}

struct Refused {
    refusal: Refusal,
    at: Instant,
    pause: Duration,
}

type Tenants = BTreeMap<Id, Live>;

impl Reconciler {
    /// Fails only if the supervisor does not answer, or has no shaper.
    pub(super) async fn run(
        &mut self,
        supervisor: &impl Supervisor,
        assigned: &[Assignment],
        now: Instant,
    ) -> Result<Vec<Outcome>> {
        let find = |id: &Id| assigned.iter().find(|tenant| tenant.id == *id);
        self.refused.retain(|(id, revision), _| {
            find(id).is_some_and(|tenant| tenant.settings.iter().any(|text| Revision::of(text) == *revision))
        });
        let mut live = supervisor.tenants().await?;
        // These go first, to free their addresses and places.
        for id in Vec::from_iter(live.keys().filter(|id| find(id).is_none()).cloned()) {
            self.remove(supervisor, &mut live, &id).await;
        }
        let mut parents_first = Vec::from_iter(assigned.iter().map(|tenant| (tenant, tables(tenant))));
        parents_first.sort_by_key(|(_, tables)| tables.iter().flatten().any(|table| parent(table).is_some()));
        for (tenant, tables) in &parents_first {
            self.serve(supervisor, &mut live, tenant, tables, now).await?;
        }
        Ok(parents_first.iter().map(|(tenant, tables)| self.outcome(&live, tenant, tables)).collect())
    }

    /// Gives a tenant the first of its settings that the supervisor takes. It keeps no others.
    async fn serve(
        &mut self,
        supervisor: &impl Supervisor,
        live: &mut Tenants,
        tenant: &Assignment,
        tables: &[Option<Table>],
        now: Instant,
    ) -> Result<()> {
        let Assignment { id, resource, settings } = tenant;
        for (index, (text, table)) in settings.iter().zip(tables).enumerate() {
            let (Some(table), serving) = (table, serving(live, id, tables)) else { continue };
            let key = (id.clone(), Revision::of(text));
            if serving == Some(index) {
                return Ok(());
            }
            let earlier = self.refused.get(&key);
            if earlier.is_some_and(|it| now < it.at + it.pause || it.refusal.interrupted && serving.is_some())
            {
                continue;
            }
            let answer = supervisor.put(id, table).await;
            let refusal = match &answer {
                Ok(Ok(())) => {
                    info!("serving {resource} as {id}");
                    self.refused.remove(&key);
                    *live = supervisor.tenants().await?;
                    return Ok(());
                }
                Ok(Err(refusal)) => refusal.clone(),
                // If these settings are what ends the shaper, the tenants after them must still get their turn.
                Err(_) => Refusal {
                    reason: "the shaper stopped while it took these settings".into(),
                    interrupted: false,
                },
            };
            if earlier.is_none_or(|earlier| earlier.refusal.reason != refusal.reason) {
                warn!("{resource}: {}", refusal.reason);
            }
            let pause = earlier.map_or(PAUSES[0], |earlier| PAUSES[1].min(2 * earlier.pause));
            self.refused.insert(key, Refused { refusal, at: now, pause });
            answer.map(drop)?;
        }
        // What it has may no longer be granted.
        if live.get(id).is_some_and(|it| !tables.iter().flatten().any(|table| *table == it.settings)) {
            self.remove(supervisor, live, id).await;
        }
        Ok(())
    }

    /// Removes a tenant, after its children. One that stays must not hold up the others.
    async fn remove(&mut self, supervisor: &impl Supervisor, live: &mut Tenants, id: &Id) {
        let children = live.iter().filter(|(_, it)| parent(&it.settings) == Some(id.as_str()));
        let family = children.map(|(child, _)| child).chain(live.contains_key(id).then_some(id));
        for id in Vec::from_iter(family.cloned()) {
            match supervisor.remove(&id).await {
                Ok(()) => {
                    info!("removed {id}");
                    live.remove(&id);
                    self.stuck.remove(&id);
                }
                Err(error) if self.stuck.insert(id.clone()) => warn!("cannot remove {id}: {error:#}"),
                Err(_) => {}
            }
        }
    }

    fn outcome(&self, live: &Tenants, tenant: &Assignment, tables: &[Option<Table>]) -> Outcome {
        let (id, serving) = (&tenant.id, serving(live, &tenant.id, tables));
        let revision = |index: usize| tenant.settings.get(index).map(|text| Revision::of(text));
        let refused = revision(0).and_then(|revision| self.refused.get(&(id.clone(), revision)));
        let reason = match (serving, tables.first()) {
            (Some(0), _) => None,
            (_, Some(Some(_))) => refused.map(|refused| refused.refusal.reason.as_str()),
            _ => Some("its settings in the Shaper are not TOML"),
        };
        Outcome {
            serving: serving.and_then(revision),
            address: serving.and_then(|_| live[id].address).map(|address| address.to_string()),
            ..Outcome::unserved(tenant, reason)
        }
    }
}

fn tables(tenant: &Assignment) -> Vec<Option<Table>> {
    tenant.settings.iter().map(|text| text.parse().ok()).collect()
}

fn parent(settings: &Table) -> Option<&str> {
    settings.get("parent")?.as_str()
}

/// The index of the table with which a tenant is served.
fn serving(live: &Tenants, id: &Id, tables: &[Option<Table>]) -> Option<usize> {
    let served = live.get(id).filter(|it| it.address.is_some())?;
    tables.iter().position(|table| table.as_ref() == Some(&served.settings))
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use anyhow::ensure;
    use futures_util::FutureExt;

    use super::*;

    /// Refuses a table with `refuse`, which says whether that interrupts. Fails at one with `crash`, and does not
    /// remove one with `stuck`.
    #[derive(Default)]
    struct Fake {
        tenants: RefCell<Tenants>,
        calls: RefCell<Vec<String>>,
    }

    impl Supervisor for Fake {
        async fn tenants(&self) -> Result<Tenants> {
            Ok(self.tenants.borrow().clone())
        }

        async fn put(&self, id: &Id, settings: &Table) -> Result<Result<(), Refusal>> {
            self.calls.borrow_mut().push(format!("put {}", number(id)));
            let mut tenants = self.tenants.borrow_mut();
            assert!(parent(settings).is_none_or(|name| tenants.keys().any(|id| id.as_str() == name)));
            ensure!(!settings.contains_key("crash"));
            if let Some(interrupted) = settings.get("refuse").and_then(toml::Value::as_bool) {
                return Ok(Err(Refusal { reason: "no".into(), interrupted }));
            }
            tenants.insert(id.clone(), Live { settings: settings.clone(), address: "[::]:1".parse().ok() });
            Ok(Ok(()))
        }

        async fn remove(&self, id: &Id) -> Result<()> {
            self.calls.borrow_mut().push(format!("remove {}", number(id)));
            let mut tenants = self.tenants.borrow_mut();
            assert!(tenants.values().all(|it| parent(&it.settings) != Some(id.as_str())));
            ensure!(!tenants[id].settings.contains_key("stuck"));
            tenants.remove(id);
            Ok(())
        }
    }

    fn id(number: u8) -> Id {
        Id::parse(&format!("k8s-000000000000-{number:012}")).unwrap()
    }

    fn number(id: &Id) -> &str {
        &id.as_str()[28..]
    }

    struct Rig {
        reconciler: Reconciler,
        supervisor: Fake,
        now: Instant,
        outcomes: Vec<Outcome>,
    }

    impl Rig {
        fn with(assigned: &[(u8, &[&str])]) -> Self {
            let (reconciler, supervisor) = Default::default();
            let mut rig = Self { reconciler, supervisor, now: Instant::now(), outcomes: Vec::new() };
            rig.run(assigned);
            rig
        }

        /// Returns the calls that change something.
        fn run(&mut self, assigned: &[(u8, &[&str])]) -> String {
            let assignment = |&(number, settings): &(u8, &[&str])| Assignment {
                id: id(number),
                resource: String::new(),
                settings: settings.iter().map(|&text| text.into()).collect(),
            };
            let assigned: Vec<_> = assigned.iter().map(assignment).collect();
            let outcomes = self.reconciler.run(&self.supervisor, &assigned, self.now).now_or_never();
            self.outcomes = outcomes.unwrap().unwrap_or_default();
            self.supervisor.calls.take().join(", ")
        }
    }

    #[test]
    fn a_new_agent_changes_only_what_differs_and_removes_first() {
        let mut rig = Rig::with(&[(1, &["port = 1"]), (2, &["port = 2"]), (3, &["port = 3"])]);
        rig.reconciler = Reconciler::default();
        let assigned: &[(u8, &[&str])] =
            &[(0, &["port = 3"]), (1, &["port = 1"]), (2, &["port = 4", "port = 2"])];
        assert_eq!(rig.run(assigned), "remove 3, put 0, put 2");
        assert_eq!(rig.run(assigned), "");
        assert!(
            rig.outcomes.iter().all(|it| it.serving.as_ref() == Some(&it.wanted) && it.message.is_none())
        );
    }

    #[test]
    fn a_tenant_that_is_lost_or_not_served_is_put_again() {
        let assigned: &[(u8, &[&str])] = &[(1, &["port = 1"]), (2, &["port = 2"])];
        let mut rig = Rig::with(assigned);
        rig.supervisor.tenants.get_mut().remove(&id(1));
        rig.supervisor.tenants.get_mut().get_mut(&id(2)).unwrap().address = None;
        assert_eq!(rig.run(assigned), "put 1, put 2");
    }

    #[test]
    fn refused_settings_are_tried_ever_less_often_while_the_earlier_serve() {
        let mut rig = Rig::with(&[(1, &["port = 1"])]);
        let tries: Vec<_> = (0..200)
            .filter(|_| {
                rig.now += Duration::from_secs(1);
                !rig.run(&[(1, &["refuse = false", "port = 1"])]).is_empty()
            })
            .collect();
        assert_eq!(tries, [0, 1, 3, 7, 15, 31, 63, 123, 183]);
        let outcome = &rig.outcomes[0];
        assert_eq!(
            (&outcome.serving, outcome.message.as_deref()),
            (&Some(Revision::of("port = 1")), Some("no"))
        );
    }

    #[test]
    fn a_refusal_that_closes_tunnels_is_not_risked_again() {
        let mut rig = Rig::with(&[(1, &["port = 1"])]);
        let assigned: &[(u8, &[&str])] = &[(1, &["refuse = true", "port = 1"])];
        assert_eq!(rig.run(assigned), "put 1");
        rig.now += 2 * PAUSES[1];
        assert_eq!(rig.run(assigned), "");
        rig.supervisor.tenants.get_mut().clear();
        assert_eq!(rig.run(assigned), "put 1, put 1");
    }

    #[test]
    fn a_refusal_does_not_keep_settings_that_were_withdrawn() {
        let mut rig = Rig::with(&[(1, &["max_rate = 9"])]);
        assert_eq!(rig.run(&[(1, &["refuse = false"])]), "put 1, remove 1");
        assert_eq!(rig.outcomes[0].address, None);
    }

    #[test]
    fn parents_come_first_and_go_last() {
        let child = |parent| format!("parent = '{}'", id(parent));
        let mut rig = Rig::with(&[]);
        assert_eq!(rig.run(&[(1, &[&child(2)]), (2, &[""])]), "put 2, put 1");
        assert_eq!(rig.run(&[(1, &[&child(0)]), (0, &[""])]), "remove 1, remove 2, put 0, put 1");
        assert_eq!(rig.run(&[]), "remove 1, remove 0");
    }

    #[test]
    fn no_tenant_holds_up_another() {
        let mut rig = Rig::with(&[(1, &["stuck = true"])]);
        let assigned: &[(u8, &[&str])] = &[(2, &["="]), (3, &[]), (4, &["crash = true"]), (5, &["port = 5"])];
        assert_eq!([rig.run(assigned), rig.run(assigned)], ["remove 1, put 4", "remove 1, put 5"]);
        let has_message: Vec<_> = rig.outcomes.iter().map(|it| it.message.is_some()).collect();
        assert_eq!(has_message, [true, true, true, false]);
    }
}
