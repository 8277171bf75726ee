//! What a run found: as the last lines of the command, and as a page.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display};

use indicatif::DecimalBytes;
use pacer_abi::Name;
use pacer_audit::{Audit, Verdict};
use pacer_profiler::{Page, Plot};

use crate::folder::{Entries, Entry};
use crate::trial::Cost;

/// The most names in one line of text, and the most rows in one table of the page.
const NAMED: usize = 5;
const LISTED: usize = 2000;

/// What an observer learns of a page or a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Group {
    /// How many leases it takes on a busy machine.
    Leases(u64),
    /// Its exchange class, and the cells of that.
    Class(u32, Name),
}

impl Display for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Leases(1) => write!(f, "1 lease"),
            Self::Leases(count) => write!(f, "{count} leases"),
            Self::Class(_, name) => write!(f, "class {name}"),
        }
    }
}

/// A page with its objects, or a file.
#[derive(Debug)]
pub(crate) struct Member {
    pub(crate) name: String,
    pub(crate) bytes: u64,
    /// Members with the same content count as one.
    pub(crate) digest: u64,
    pub(crate) group: Group,
}

pub(crate) struct Report {
    /// Why the classes are of their kind.
    pub(crate) choice: String,
    /// What the classes were fitted to hide, and the word for them.
    pub(crate) members: Vec<Member>,
    pub(crate) noun: &'static str,
    /// With a steady class, the files that no page loads.
    pub(crate) others: Vec<Member>,
    /// The member of median size: its name, and its cost without Pacer and through it.
    pub(crate) typical: (String, Cost, Cost),
    /// The URLs that were fetched through the tunnel.
    pub(crate) tried: usize,
    /// With the number of its labels. `None` if no two members should look alike.
    pub(crate) audit: Option<(Audit, usize)>,
    pub(crate) warnings: Vec<String>,
    /// Since the last run, if there was one.
    pub(crate) changes: Vec<String>,
    /// What to type next.
    pub(crate) commands: Vec<String>,
}

impl Report {
    pub(crate) fn entries(&self) -> Entries {
        let entry = |member: &Member| {
            (member.name.clone(), Entry { bytes: member.bytes, group: member.group.to_string() })
        };
        self.members.iter().chain(&self.others).map(entry).collect()
    }

    pub(crate) fn verdict(&self) -> Verdict {
        self.audit.as_ref().map_or(Verdict::Inconclusive, |(audit, _)| audit.verdict)
    }

    /// A few lines, each under a word.
    pub(crate) fn text(&self) -> String {
        let serve = self.commands.iter().map(|command| ("Serve", command.clone()));
        let (mut text, mut last) = (String::new(), "");
        for (word, line) in self.findings().into_iter().chain(serve) {
            text += &format!("{:9}{line}\n", if word == last { "" } else { word });
            last = word;
        }
        text
    }

    pub(crate) fn page(&self, classes: &str) -> Page {
        let page = Page::new("A site, tuned").paragraph("This page shows what Pacer hides: keep it private.");
        let mut page =
            self.findings().iter().fold(page, |page, (word, line)| page.paragraph(format!("{word}: {line}")));
        page = self.commands.iter().fold(page.heading("Serving"), Page::paragraph).heading("Groups");
        page = page.paragraph("An observer can tell the groups apart, but not the members of one.");
        let row = |(group, members): (&Group, &Vec<&Member>)| {
            let sizes = || members.iter().map(|member| member.bytes);
            let [least, most] =
                [sizes().min(), sizes().max()].map(|bytes| DecimalBytes(bytes.unwrap_or(0)).to_string());
            vec![group.to_string(), crowd(members).to_string(), least, most]
        };
        let groups = groups(&self.members);
        page = page.table(&["group", self.noun, "smallest", "largest"], groups.iter().map(row).collect());
        let crowds = groups.values().flat_map(|members| {
            let crowd = crowd(members) as f64;
            members.iter().map(move |member| (member.bytes.max(1) as f64 / 1e3, crowd))
        });
        let dots = crowds.step_by(self.members.len().div_ceil(LISTED).max(1)).collect();
        page = page.plot(
            &Plot::new("How many each hides among", "kB", "in its group")
                .log_x()
                .log_y()
                .dots(self.noun, dots),
        );

        let mut exposed = self.exposed();
        exposed.extend(self.others.iter().filter(|file| file.group != Group::Leases(1)));
        if !exposed.is_empty() {
            let row = |member: &&Member| {
                vec![member.name.clone(), DecimalBytes(member.bytes).to_string(), member.group.to_string()]
            };
            page = page
                .heading("What stands out")
                .table(&["URL", "size", "group"], exposed.iter().take(LISTED).map(row).collect());
        }
        if let Some((audit, _)) = &self.audit {
            page = audit.text().lines().fold(page.heading("The audit"), Page::paragraph);
        }
        page.heading("The classes")
            .table(&["classes.toml"], classes.lines().take(LISTED).map(|line| vec![line.into()]).collect())
    }

    /// The members that are alone in their group, or take more than one lease.
    fn exposed(&self) -> Vec<&Member> {
        let stands_out =
            |(group, members): &(Group, Vec<_>)| crowd(members) == 1 || matches!(group, Group::Leases(2..));
        groups(&self.members).into_iter().rev().filter(stands_out).flat_map(|(_, members)| members).collect()
    }

    fn findings(&self) -> Vec<(&'static str, String)> {
        let (name, plain, shaped) = &self.typical;
        let mut lines = vec![("Classes", self.choice.clone()), ("Hidden", self.hidden())];
        lines.extend(self.visible().into_iter().map(|line| ("Visible", line)));
        let cost = format!(
            "{} and {} ms on loopback for one of median size, {name}. Without Pacer, {} and {} ms.",
            DecimalBytes(shaped.bytes),
            shaped.time.as_millis(),
            DecimalBytes(plain.bytes),
            plain.time.as_millis()
        );
        lines.extend([
            ("Cost", cost),
            ("Tried", format!("All {} URLs came through the tunnel.", self.tried)),
            ("Audit", self.audit_line()),
        ]);
        lines.extend(self.changes.iter().map(|change| ("Changed", change.clone())));
        lines.extend(self.warnings.iter().map(|warning| ("Warning", warning.clone())));
        lines
    }

    fn hidden(&self) -> String {
        let (groups, noun, all) = (groups(&self.members), self.noun, self.members.len());
        let mut crowds = groups
            .iter()
            .filter(|(group, _)| !matches!(group, Group::Leases(2..)))
            .map(|(_, members)| crowd(members));
        let (hidden, least) = (all - self.exposed().len(), crowds.by_ref().filter(|&crowd| crowd > 1).min());
        match (least, groups.keys().next()) {
            (None, _) => format!("Nothing: no two different {noun} look alike."),
            (Some(least), Some(Group::Leases(_))) => {
                format!("{hidden} of {all} {noun} take one lease, so each hides among {least}.")
            }
            (Some(least), _) => format!(
                "{hidden} of {all} {noun} each hide among {least} or more, in {} groups.",
                groups.len()
            ),
        }
    }

    fn visible(&self) -> Vec<String> {
        let (groups, noun, mut lines) = (groups(&self.members), self.noun, Vec::new());
        let longer = |members: &'_ [Member]| {
            let mut longer: Vec<_> =
                members.iter().filter(|member| matches!(member.group, Group::Leases(2..))).collect();
            longer.sort_by_key(|member| std::cmp::Reverse(member.group));
            longer.iter().map(|member| member.name.clone()).collect::<Vec<_>>()
        };
        let (pages, files) = (longer(&self.members), longer(&self.others));
        if !pages.is_empty() {
            lines.push(format!(
                "{} of the {noun} may take more leases, which sets them apart: {}.",
                pages.len(),
                some_of(&pages)
            ));
        }
        let alone: Vec<_> = groups
            .values()
            .rev()
            .filter(|members| crowd(members) == 1)
            .map(|members| &members[0].name)
            .collect();
        if !alone.is_empty() {
            lines.push(format!("Alone in their group, so an observer can name them: {}.", some_of(&alone)));
        }
        if !files.is_empty() {
            lines.push(format!(
                "{} of {} other files may take more than one lease: {}.",
                files.len(),
                self.others.len(),
                some_of(&files)
            ));
        }
        lines.push(match groups.keys().next() {
            Some(Group::Leases(_)) => {
                "When each load starts, and whatever a script fetches after its lease.".into()
            }
            _ => "When each request is made, and its group.".into(),
        });
        lines
    }

    fn audit_line(&self) -> String {
        let noun = self.noun;
        match &self.audit {
            None => format!("None, since it needs two {noun} that should look alike."),
            Some((audit, labels)) => match audit.verdict {
                Verdict::Pass => format!("Pass: nothing told {labels} {noun} of one group apart."),
                Verdict::Leak => {
                    format!("LEAK: the packets told {labels} {noun} of one group apart. The report says how.")
                }
                Verdict::Inconclusive => {
                    format!("Inconclusive, on {labels} {noun} of one group. The report says why.")
                }
            },
        }
    }
}

fn groups(members: &[Member]) -> BTreeMap<Group, Vec<&Member>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    members.iter().for_each(|member| groups.entry(member.group).or_default().push(member));
    groups
}

/// How many different things an observer must choose among.
fn crowd(members: &[&Member]) -> usize {
    members.iter().map(|member| member.digest).collect::<BTreeSet<_>>().len()
}

/// How the site differs from the last run's.
pub(crate) fn changes(last: &Entries, now: &Entries) -> Vec<String> {
    let only_in = |these: &'_ Entries, those: &Entries| {
        Vec::from_iter(these.keys().filter(|name| !those.contains_key(*name)).cloned())
    };
    let differ = |differs: fn(&Entry, &Entry) -> bool| {
        let changed =
            now.iter().filter(|(name, entry)| last.get(*name).is_some_and(|last| differs(last, entry)));
        changed.map(|(name, _)| name.clone()).collect::<Vec<_>>()
    };
    let kinds = [
        ("New", only_in(now, last)),
        ("Gone", only_in(last, now)),
        ("Of another size", differ(|a, b| a.bytes != b.bytes)),
        ("In another group", differ(|a, b| a.group != b.group)),
    ];
    let lines = kinds
        .iter()
        .filter(|(_, names)| !names.is_empty())
        .map(|(kind, names)| format!("{kind}: {}.", some_of(names)));
    Some(lines.collect::<Vec<_>>())
        .filter(|lines| !lines.is_empty())
        .unwrap_or_else(|| vec!["No URL, size or group.".into()])
}

/// The first few names, and how many more there are.
pub(crate) fn some_of(names: impl IntoIterator<Item = impl Display, IntoIter: ExactSizeIterator>) -> String {
    let mut names = names.into_iter();
    let first = names.by_ref().take(NAMED).map(|name| name.to_string()).collect::<Vec<_>>().join(", ");
    if names.len() == 0 { first } else { format!("{first} and {} more", names.len()) }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn text(members: &[(&str, u64, Group)]) -> String {
        let cost = Cost { bytes: 0, time: Duration::ZERO };
        let member =
            |&(name, digest, group): &(&str, _, _)| Member { name: name.into(), bytes: 1, digest, group };
        let report = Report {
            choice: String::new(),
            members: members.iter().map(member).collect(),
            noun: "pages",
            others: Vec::new(),
            typical: (String::new(), cost, cost),
            tried: 0,
            audit: None,
            warnings: Vec::new(),
            changes: Vec::new(),
            commands: Vec::new(),
        };
        report.text()
    }

    #[test]
    fn pages_that_outlast_a_lease_do_not_count_as_hidden() {
        let leases = [("/a", 1), ("/b", 1), ("/c", 2), ("/d", 2), ("/e", 3)];
        let text = text(&Vec::from_iter(
            leases.into_iter().zip(0..).map(|((name, count), digest)| (name, digest, Group::Leases(count))),
        ));
        for line in [
            "2 of 5 pages take one lease, so each hides among 2.",
            "sets them apart: /e, /c, /d.",
            "can name them: /e.",
        ] {
            assert!(text.contains(line), "{text}");
        }
    }

    #[test]
    fn one_page_under_two_names_is_alone() {
        let group = Group::Class(1, Name::DEFAULT);
        let text = text(&[("/docs/", 7, group), ("/docs/index.html", 7, group)]);
        assert!(text.contains("Hidden   Nothing") && text.contains("can name them: /docs/."), "{text}");
    }
}
