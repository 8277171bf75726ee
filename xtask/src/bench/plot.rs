//! The speed figures beside their targets, as a table and as a picture.

use std::fmt::Write;

use pacer_rig::figure::Figure;

const WIDTH: usize = 760;
const ROW: usize = 26;
/// Where the bars start, and the length of one that just meets its target.
const LEFT: f64 = 330.0;
const TARGET: f64 = 240.0;
/// A longer bar is cut, to leave room for its numbers.
const LONGEST: f64 = 1.3;

pub(super) fn table(figures: &[Figure]) -> String {
    let mut table = format!("{:<50}{:<8}target\n", "measure", "ratio");
    for figure @ Figure { name, value, target, .. } in figures {
        let verdict = if figure.attainment() >= 1.0 { "met" } else { "missed" };
        let _ = writeln!(table, "{name:<50}{value:<8.2}{target:<8.2}{verdict}");
    }
    table
}

pub(super) fn svg(figures: &[Figure]) -> String {
    let (bottom, line) = (12 + ROW * figures.len(), LEFT + TARGET);
    let (height, caption) = (bottom + 30, bottom + 18);
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 {WIDTH} {height}' width='{WIDTH}' role='img' \
         font-family='sans-serif' font-size='13'>\n<title>Each speed as a share of its target</title>\n\
         <rect width='{WIDTH}' height='{height}' fill='#fff'/>\n"
    );
    for (row, figure @ Figure { name, value, target, .. }) in figures.iter().enumerate() {
        let (top, length) = (14 + ROW * row, TARGET * figure.attainment().min(LONGEST));
        let colour = if figure.attainment() >= 1.0 { "#0072b2" } else { "#d55e00" };
        let (text, label, inside) = (top + 14, LEFT - 8.0, LEFT + 6.0);
        let _ = writeln!(
            svg,
            "<text x='{label}' y='{text}' text-anchor='end'>{name}</text>\
             <rect x='{LEFT}' y='{top}' width='{length:.0}' height='19' fill='{colour}'/>\
             <text x='{inside}' y='{text}' fill='#fff'>{value:.2}</text>\
             <text x='{}' y='{text}' text-anchor='end'>target {target}</text>",
            WIDTH - 12
        );
    }
    svg + &format!(
        "<path d='M{line} 8V{bottom}' stroke='#000' stroke-dasharray='4 3'/>\
         <text x='{line}' y='{caption}' text-anchor='middle'>the target; longer is faster</text>\n</svg>\n"
    )
}
