//! The observer's views side by side, as a picture: for each page, the bytes sent so far against time.

use std::time::Duration;

use pacer_rig::shape::Shape;

use super::{PAGES, ROUNDS, View, axis, summary};

const MARGIN: f64 = 24.0;
const LEFT: f64 = 168.0;
const TOP: f64 = 112.0;
const PLOT_WIDTH: f64 = 360.0;
const PLOT_HEIGHT: f64 = 52.0;
const COLUMN: f64 = PLOT_WIDTH + 44.0;
const ROW: f64 = PLOT_HEIGHT + 30.0;

const INK: &str = "#1f2933";
const MUTED: &str = "#5f6b7a";
const GRID: &str = "#dde2e8";
const COLOURS: [&str; 2] = ["#c2410c", "#1d63c4"];

pub(super) fn draw(views: &[View; 2]) -> String {
    let bottom = TOP + ROW * PAGES.len() as f64;
    let (width, height) = (LEFT + COLUMN + PLOT_WIDTH + MARGIN + 12.0, bottom + 80.0);
    let totals =
        views.iter().flat_map(|view| &view.shapes).map(|s| s.down.iter().map(|packet| packet.size).sum());
    let scale = Scale { time: axis(views), bytes: totals.max().unwrap_or(0).max(1) };

    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 {width} {height}' width='{width}' \
         font-family='Helvetica, Arial, sans-serif' font-size='12'>\n\
         <title>What an observer of the network sees, plain and through Pacer</title>\n\
         <rect width='100%' height='100%' fill='white'/>\n"
    );
    svg +=
        &text(MARGIN, 36.0, INK, "font-size='19' font-weight='bold'", "What an observer of the network sees");
    svg += &text(
        MARGIN,
        57.0,
        MUTED,
        "font-size='13'",
        "Bytes from the server so far, against the time since the request",
    );
    for (row, page) in PAGES.iter().enumerate() {
        svg += &text(MARGIN, TOP + ROW * row as f64 + 52.0, INK, "font-size='14'", page.path);
    }
    for (column, (view, colour)) in views.iter().zip(COLOURS).enumerate() {
        let x = LEFT + COLUMN * column as f64;
        svg += &text(x, TOP - 14.0, colour, "font-size='16' font-weight='bold'", view.title);
        for (row, shape) in view.shapes.iter().enumerate() {
            let y = TOP + ROW * row as f64 + 14.0;
            svg += &text(x, y, MUTED, "", &summary(shape));
            svg += &plot(shape, &scale, x, y + 6.0 + PLOT_HEIGHT, colour);
        }
        for tick in scale.ticks() {
            let label = format!("{} ms", tick.as_millis());
            svg +=
                &text(x + scale.x(tick), bottom + 6.0, MUTED, "font-size='11' text-anchor='middle'", &label);
        }
        svg += &text(x, bottom + 34.0, colour, "font-size='14' font-weight='bold'", &view.verdict());
    }
    let method = format!(
        "The typical one of {ROUNDS} fetches, recorded by a relay on loopback. Acknowledgements and heartbeats are \
         not drawn. Made by cargo xtask demo."
    );
    svg + &text(MARGIN, bottom + 64.0, MUTED, "font-size='11'", &method) + "</svg>\n"
}

struct Scale {
    time: Duration,
    bytes: usize,
}

impl Scale {
    fn x(&self, at: Duration) -> f64 {
        PLOT_WIDTH * at.div_duration_f64(self.time)
    }

    fn ticks(&self) -> impl Iterator<Item = Duration> {
        (0..=5).map(|step| self.time * step / 5)
    }
}

/// A step for each packet, above a baseline that starts at (`x`, `y`).
fn plot(shape: &Shape, scale: &Scale, x: f64, y: f64, colour: &str) -> String {
    let grid: String = scale.ticks().map(|tick| format!("M{:.1} 0v-{PLOT_HEIGHT}", scale.x(tick))).collect();
    let (mut steps, mut total) = (String::from("M0 0"), 0);
    for packet in &shape.down {
        total += packet.size;
        steps +=
            &format!("H{:.1}V-{:.1}", scale.x(packet.at), PLOT_HEIGHT * total as f64 / scale.bytes as f64);
    }
    format!(
        "<g transform='translate({x} {y})'>\n<path d='{grid}M0 0H{PLOT_WIDTH}' stroke='{GRID}' fill='none'/>\n\
         <path d='{steps}H{PLOT_WIDTH}V0' fill='{colour}' opacity='0.14'/>\n\
         <path d='{steps}H{PLOT_WIDTH}' stroke='{colour}' stroke-width='1.6' fill='none'/>\n</g>\n"
    )
}

fn text(x: f64, y: f64, colour: &str, style: &str, words: &str) -> String {
    let words = words.replace('&', "&amp;").replace('<', "&lt;");
    format!("<text x='{x:.1}' y='{y:.1}' fill='{colour}' {style}>{words}</text>\n")
}
