//! DASH manifests of one period, with a `SegmentTemplate` or a `SegmentList`.

use anyhow::{Context, Result, bail, ensure};
use roxmltree::{Document, Node};

use super::folder::{RANGES, Site, Stream, resolve};
use crate::corpus::{File, Kind, Track};

pub(super) fn read(site: &Site<'_>, manifest: &File) -> Result<Stream> {
    let text = site.text(manifest)?;
    let document = Document::parse(text.trim_start()).context("this is not valid XML")?;
    let root = document.root_element();
    ensure!(
        root.attribute("type") != Some("dynamic"),
        "a live stream's sizes are unknown; use a steady class"
    );
    let [period] = children(root, "Period").collect::<Vec<_>>()[..] else {
        bail!("expected one Period; list other streams' segments in a table with a `path` column");
    };
    let duration = period.attribute("duration").or(root.attribute("mediaPresentationDuration"));
    let mut stream = Stream::default();
    for node in period.descendants().filter(|node| node.has_tag_name("Representation")) {
        let mut urls: Vec<_> =
            node.ancestors().filter_map(|node| children(node, "BaseURL").next()?.text()).collect();
        urls.reverse();
        let base = urls.into_iter().fold(manifest.path.clone(), |base, url| resolve(&base, url));
        let track = Representation { site, node, base }.track(duration.and_then(seconds), &mut stream.extras);
        stream
            .tracks
            .push(track.with_context(|| format!("line {}", document.text_pos_at(node.range().start).row))?);
    }
    Ok(stream)
}

struct Representation<'a> {
    site: &'a Site<'a>,
    node: Node<'a, 'a>,
    base: String,
}

impl<'a> Representation<'a> {
    fn track(&self, duration: Option<f64>, extras: &mut Vec<File>) -> Result<Track> {
        let media =
            self.node.ancestors().find_map(|n| n.attribute("contentType").or(n.attribute("mimeType")));
        let kind = match media.and_then(|media| media.split('/').next()) {
            Some("video") | None => Kind::Video,
            Some("audio") => Kind::Audio,
            Some(_) => Kind::Text,
        };
        let segments = if let Some(media) = self.template("media") {
            if let Some(initialisation) = self.template("initialization") {
                extras.push(self.file(&self.expand(initialisation, 0, 0)?)?);
            }
            self.templated(media, duration)?
        } else if let Some(list) = self.inherited("SegmentList").next() {
            for url in children(list, "Initialization").filter_map(|node| node.attribute("sourceURL")) {
                extras.push(self.file(url)?);
            }
            let file = |url: Node<'_, '_>| {
                self.file(
                    url.attribute("media").filter(|_| !url.has_attribute("mediaRange")).context(RANGES)?,
                )
            };
            children(list, "SegmentURL").map(file).collect::<Result<_>>()?
        } else {
            // Subtitles often come as one file.
            ensure!(kind == Kind::Text, RANGES);
            vec![self.site.file(&self.base)?]
        };
        Ok(Track::new(kind, number(self.node.attribute("bandwidth"), 0)?, segments))
    }

    fn templated(&self, media: &str, duration: Option<f64>) -> Result<Vec<File>> {
        let first = number(self.template("startNumber"), 1)?;
        let scale = number(self.template("timescale"), 1)? as f64;
        let offset = number(self.template("presentationTimeOffset"), 0)?;
        let end = duration.map(|seconds| offset as f64 + seconds * scale);
        let mut segments: Vec<File> = Vec::new();
        // Adds `count` segments; without a count, those up to `end`, and any more that the folder has.
        let mut run = |time: &mut u64, step: u64, count: Option<u64>, end: Option<f64>| {
            ensure!(step > 0, "a segment needs a duration above zero");
            for _ in 0..count.unwrap_or(u64::MAX) {
                let next = time.saturating_add(step);
                let file = match self.file(&self.expand(
                    media,
                    first.saturating_add(segments.len() as u64),
                    *time,
                )?) {
                    Err(_) if count.is_none() && end.is_none_or(|end| next as f64 > end) => break,
                    file => file?,
                };
                ensure!(segments.last() != Some(&file), "{media:?} names one file twice; add $Number$ to it");
                segments.push(file);
                *time = next;
            }
            Ok(())
        };
        let Some(timeline) =
            self.inherited("SegmentTemplate").find_map(|t| children(t, "SegmentTimeline").next())
        else {
            run(&mut { offset }, number(self.template("duration"), 0)?, None, end)?;
            return Ok(segments);
        };
        let mut time = 0;
        for entry in children(timeline, "S") {
            time = number(entry.attribute("t"), time)?;
            let step = number(entry.attribute("d"), 0)?;
            let until = entry.next_sibling_element().and_then(|next| next.attribute("t"));
            let count = match entry.attribute("r") {
                Some("-1") if until.is_none() => None,
                Some("-1") => Some(number(until, 0)?.saturating_sub(time).div_ceil(step.max(1))),
                repeats => Some(number(repeats, 0)?.saturating_add(1)),
            };
            run(&mut time, step, count, end)?;
        }
        Ok(segments)
    }

    /// Fills in `$Number%05d$` and its like.
    fn expand(&self, template: &str, number: u64, time: u64) -> Result<String> {
        let mut url = String::new();
        for (index, part) in template.split('$').enumerate() {
            if index % 2 == 0 {
                url += part;
                continue;
            }
            let (name, format) = part.split_once('%').unwrap_or((part, "0d"));
            let width = format.strip_suffix('d').and_then(|width| width.parse::<u8>().ok()).map(usize::from);
            let width =
                width.with_context(|| format!("{template:?} has a format other than `%05d`'s kind"))?;
            let value = match name {
                "" => "$".into(),
                "Number" => number.to_string(),
                "Time" => time.to_string(),
                "RepresentationID" => self.node.attribute("id").context("`id` is missing")?.into(),
                "Bandwidth" => self.node.attribute("bandwidth").context("`bandwidth` is missing")?.into(),
                _ => bail!("{template:?} has the unknown identifier {name:?}"),
            };
            url += &format!("{value:0>width$}");
        }
        Ok(url)
    }

    fn file(&self, url: &str) -> Result<File> {
        self.site.file(&resolve(&self.base, url))
    }

    /// The elements of this name that apply, nearest first.
    fn inherited(&self, name: &'a str) -> impl Iterator<Item = Node<'a, 'a>> {
        self.node.ancestors().flat_map(move |node| children(node, name))
    }

    fn template(&self, attribute: &str) -> Option<&'a str> {
        self.inherited("SegmentTemplate").find_map(|template| template.attribute(attribute))
    }
}

fn children<'a>(node: Node<'a, 'a>, name: &'a str) -> impl Iterator<Item = Node<'a, 'a>> {
    node.children().filter(move |child| child.has_tag_name(name))
}

fn number(text: Option<&str>, default: u64) -> Result<u64> {
    text.map_or(Ok(default), |text| {
        text.trim().parse().with_context(|| format!("{text:?} is no whole number"))
    })
}

/// A duration such as `PT1H2M3.5S`. Its days count; its years and months do not.
fn seconds(text: &str) -> Option<f64> {
    let (date, time) = text.strip_prefix('P')?.split_once('T')?;
    let days = date.rsplit(['Y', 'M']).next()?;
    let parts = days.split_inclusive('D').chain(time.split_inclusive(['H', 'M', 'S']));
    let units = [('D', 86_400.0), ('H', 3600.0), ('M', 60.0), ('S', 1.0)];
    parts
        .map(|part| {
            units.iter().find_map(|&(unit, size)| Some(part.strip_suffix(unit)?.parse::<f64>().ok()? * size))
        })
        .sum()
}
