//! The observer's views side by side, as text 100 columns wide.

use std::time::Duration;

use pacer_rig::shape::Shape;

use super::{PAGES, View, axis, summary};

const LABEL: usize = 18;
const STRIP: usize = 38;
const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

pub(super) fn draw(views: &[View]) -> String {
    let axis = axis(views);
    let shapes = views.iter().flat_map(|view| &view.shapes);
    let tallest = shapes.flat_map(|shape| bins(shape, axis)).max().unwrap_or(0).max(1);
    let row = |label: &str, cell: &dyn Fn(&View) -> String| {
        let cells: String = views.iter().map(|view| format!("   {:STRIP$}", cell(view))).collect();
        format!("{label:LABEL$}{}\n", cells.trim_end())
    };

    let mut text =
        String::from("\nWhat an observer of the network sees: bytes from the server over time\n\n");
    text += &row("", &|view| view.title.into());
    text += &row("", &|_| format!("0 {:─>1$}", format!(" {} ms", axis.as_millis()), STRIP - 2));
    for (index, page) in PAGES.iter().enumerate() {
        text += &row(page.path, &|view| strip(&view.shapes[index], axis, tallest));
        text += &row("", &|view| summary(&view.shapes[index]));
        text += "\n";
    }
    text + &row("", &View::verdict) + "\n"
}

/// The bytes that went down in each column's span of time.
fn bins(shape: &Shape, axis: Duration) -> [usize; STRIP] {
    let mut bins = [0; STRIP];
    for packet in &shape.down {
        let column = packet.at.as_nanos() * STRIP as u128 / axis.as_nanos();
        bins[usize::try_from(column).expect("the axis holds every packet")] += packet.size;
    }
    bins
}

fn strip(shape: &Shape, axis: Duration, tallest: usize) -> String {
    let bar =
        |&bytes: &usize| if bytes == 0 { '·' } else { BARS[(bytes * BARS.len()).div_ceil(tallest) - 1] };
    bins(shape, axis).iter().map(bar).collect()
}
