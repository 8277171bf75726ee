//! The steps from a surveyed site to classes that have been tried: for a steady class, and for exchange classes.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use pacer_abi::Leak;
use pacer_config::Map;
use pacer_schedule::capacity_of;

use crate::browser::{self, Cache};
use crate::command::Goal;
use crate::exchange;
use crate::folder::{Draft, Folder, MAP};
use crate::http::GZIP;
use crate::page_load::PageLoad;
use crate::report::{Group, Member, Report, some_of};
use crate::site::Site;
use crate::steady::{self, Leased};
use crate::trial::{self, Cost, Fetching, Observer, median};
use crate::tunnel::Launcher;

/// A site gets a steady class if one in so many of its pages and files is a page with objects.
const PAGES_FOR_STEADY: usize = 10;
/// A steady class carries a file of any size, so the start of a large one is proof enough.
const STEADY_FETCHING: Fetching = Fetching { connections: 3, encoding: Some(GZIP), limit: 4 << 20 };
/// A class with more cells is audited only if no smaller one can be, since that takes long.
const MAX_AUDITED_CELLS: u32 = 500;

/// The kinds of class.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Kind {
    /// One lease for each page load, for browsers
    Steady,
    /// A class for each size, for files that are fetched one at a time
    Exchange,
}

pub(crate) struct Run<'a> {
    pub(crate) site: &'a Site,
    pub(crate) folder: &'a Folder,
    pub(crate) launcher: Launcher<'a>,
    pub(crate) goal: Goal,
    pub(crate) rounds: Option<usize>,
}

/// What is to be tried, and how.
struct Plan<'a> {
    /// What the classes hide, with the group of each.
    loads: Vec<(&'a PageLoad<'a>, Group)>,
    noun: &'static str,
    fetching: Fetching,
    /// The group that is audited.
    audited: Option<Group>,
    /// A silence that no load has in it.
    gap: Duration,
}

impl Run<'_> {
    pub(crate) fn tune(&self, loads: &[PageLoad<'_>], kind: Option<Kind>) -> Result<(Draft, Report)> {
        let pages = loads.iter().filter(|load| load.has_objects()).count();
        let suited = if pages * PAGES_FOR_STEADY >= loads.len() { Kind::Steady } else { Kind::Exchange };
        let kind = kind.unwrap_or(suited);
        let (draft, mut report) = if kind == Kind::Steady { self.steady(loads) } else { self.exchange() }?;
        let name =
            if kind == Kind::Steady { "One steady class, with a lease" } else { "Exchange classes, by size" };
        report.choice =
            format!("{name}. Pages that load other objects: {pages} of {} URLs.", self.site.served().count());
        if kind == Kind::Exchange && pages > 0 {
            report.warnings.push(
                "A browser's requests for a page's objects show the page. For browsers, add --kind steady."
                    .into(),
            );
        }
        Ok((draft, report))
    }

    fn steady(&self, loads: &[PageLoad<'_>]) -> Result<(Draft, Report)> {
        eprintln!("Fitting a lease");
        let draft = self.folder.draft(&steady::fit(loads, &self.folder.own_classes, &self.goal)?, None)?;
        let class = Leased::new(&draft.classes.classes()?, &self.goal)?;
        let has_pages = loads.iter().any(PageLoad::is_page);
        let grouped = loads.iter().map(|load| (load, class.group(load)));
        let (loads, others): (Vec<_>, Vec<_>) = grouped.partition(|(load, _)| load.is_page() || !has_pages);
        let noun = if has_pages { "pages" } else { "files" };
        let plan = Plan {
            loads,
            noun,
            fetching: STEADY_FETCHING,
            audited: Some(Group::Leases(1)),
            gap: class.gap(),
        };
        let report = Report { others: self.members(&others), ..self.try_out(&draft, plan)? };
        Ok((draft, report))
    }

    fn exchange(&self) -> Result<(Draft, Report)> {
        eprintln!("Clustering the files, and timing them through a private tunnel");
        let (classes, map) = exchange::fit(self.site, self.launcher, &self.goal)?;
        let draft = self.folder.draft(&classes, Some(&map))?;
        let classes = draft.classes.classes()?;
        let map = Map::parse(draft.map.as_deref().unwrap_or_default(), &self.folder.path(MAP))?;

        let files: Vec<_> = exchange::files(self.site).into_iter().map(PageLoad::new).collect();
        let names: BTreeSet<_> = files.iter().map(|file| exchange::class_of(&map, file.document())).collect();
        let schedules = names.into_iter().map(|name| Ok((name, exchange::schedule(&classes, name)?)));
        let schedules = schedules.collect::<Result<BTreeMap<_, _>>>()?;
        let (mut loads, mut too_large) = (Vec::new(), Vec::new());
        for load in &files {
            let (file, name) = (load.document(), exchange::class_of(&map, load.document()));
            let cell_size = classes.options_of(name).cell_size.map_or(self.goal.cell_size, usize::from);
            if file.head_bytes + file.largest_body()
                > u64::from(schedules[&name].cells) * capacity_of(cell_size)
            {
                too_large.push(format!("{} in {name}", self.site.name(&file.url)));
            }
            loads.push((load, Group::Class(schedules[&name].cells, name)));
        }
        ensure!(
            too_large.is_empty(),
            "with your changes ({}), files outgrow their classes: {}; undo them, or give another --out",
            some_of(&draft.kept),
            some_of(&too_large)
        );
        let gap = schedules.values().map(exchange::gap).max().unwrap_or_default();
        let plan =
            Plan { audited: widest_class(&loads), loads, noun: "files", fetching: exchange::FETCHING, gap };
        let report = self.try_out(&draft, plan)?;
        Ok((draft, report))
    }

    /// Serves the draft, fetches every URL, measures a typical load, and audits a group.
    fn try_out(&self, draft: &Draft, mut plan: Plan<'_>) -> Result<Report> {
        let resources: Vec<_> = self.site.served().collect();
        eprintln!("Fetching {} URLs through a private tunnel", resources.len());
        let tunnels = self.launcher.start(&draft.classes, draft.map.as_deref(), None)?;
        let retried = trial::fetch_all(self.site, &resources, &tunnels, &plan.fetching)?;
        let late = retried as u64 + tunnels.count(Leak::Extension)?;
        let warning = format!(
            "Responses were reset or extended {late} times, which shows. If the machine was not busy, raise `delay`."
        );

        let observer = Observer { tunnels: &tunnels, gap: plan.gap };
        observer.settle()?;
        plan.loads.sort_by_key(|(load, _)| load.bytes());
        let &(typical, _) = plan.loads.get(plan.loads.len() / 2).context("the site has nothing to load")?;
        let plain_times = (0..3).map(|_| browser::load(typical, self.launcher.back_end, Cache::Cold));
        let plain = Cost { bytes: typical.bytes(), time: median(plain_times.collect::<Result<_>>()?) };
        let shaped = observer.cost(typical)?;

        let alike = trial::spread(
            plan.loads
                .iter()
                .filter(|(_, group)| Some(*group) == plan.audited)
                .map(|&(load, _)| load)
                .collect(),
        );
        let audit = (alike.len() > 1).then(|| {
            eprintln!("Auditing {} {}", alike.len(), plan.noun);
            observer.audit(self.site, &alike, self.rounds).map(|audit| (audit, alike.len()))
        });
        Ok(Report {
            choice: String::new(),
            members: self.members(&plan.loads),
            noun: plan.noun,
            others: Vec::new(),
            typical: (self.site.name(&typical.document().url), plain, shaped),
            tried: resources.len(),
            audit: audit.transpose()?,
            warnings: Vec::from_iter((late > 0).then_some(warning)),
            changes: Vec::new(),
            commands: Vec::new(),
        })
    }

    fn members(&self, loads: &[(&PageLoad<'_>, Group)]) -> Vec<Member> {
        let member = |&(load, group): &(&PageLoad<'_>, Group)| Member {
            name: self.site.name(&load.document().url),
            bytes: load.bytes(),
            digest: load.content().digest,
            group,
        };
        loads.iter().map(member).collect()
    }
}

/// The class whose files differ most in size, where a leak would show best.
fn widest_class(loads: &[(&PageLoad<'_>, Group)]) -> Option<Group> {
    let mut ranges = BTreeMap::new();
    for (load, group) in loads {
        let (least, most, digests) = ranges.entry(*group).or_insert((u64::MAX, 0, BTreeSet::new()));
        (*least, *most) = (load.bytes().min(*least), load.bytes().max(*most));
        digests.insert(load.content().digest);
    }
    let is_quick = |group: &Group| matches!(group, Group::Class(..=MAX_AUDITED_CELLS, _));
    let mixed = ranges.into_iter().filter(|(_, (.., digests))| digests.len() > 1);
    mixed.max_by_key(|(group, (least, most, _))| (is_quick(group), most - least)).map(|(group, _)| group)
}
