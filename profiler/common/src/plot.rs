//! Plots of points, as SVG.

use std::fmt::Write;

use crate::page::escape;

const WIDTH: f64 = 760.0;
/// The edges of the area in which points lie.
const LEFT: f64 = 70.0;
const RIGHT: f64 = 740.0;
const TOP: f64 = 36.0;
const BOTTOM: f64 = 330.0;
/// Okabe and Ito's palette, which readers with any colour vision can tell apart.
const COLOURS: [&str; 7] = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"];
/// A series with more points is thinned evenly.
const MAX_POINTS: usize = 4000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Style {
    Line,
    Steps,
    Dots,
}

/// A name, a style and points.
type Series = (String, Style, Vec<(f64, f64)>);

/// A plot under construction. Points that an axis cannot show are left out.
#[derive(Clone, Debug)]
#[must_use]
pub struct Plot {
    title: String,
    labels: [String; 2],
    logarithmic: [bool; 2],
    series: Vec<Series>,
}

impl Plot {
    /// An empty plot with linear axes.
    pub fn new(title: impl AsRef<str>, x_label: impl AsRef<str>, y_label: impl AsRef<str>) -> Self {
        let labels = [escape(x_label.as_ref()), escape(y_label.as_ref())];
        Self { title: escape(title.as_ref()), labels, logarithmic: [false; 2], series: Vec::new() }
    }

    /// Makes the horizontal axis logarithmic.
    pub fn log_x(mut self) -> Self {
        self.logarithmic[0] = true;
        self
    }

    /// Makes the vertical axis logarithmic.
    pub fn log_y(mut self) -> Self {
        self.logarithmic[1] = true;
        self
    }

    /// Adds points joined by straight lines.
    pub fn line(self, name: impl AsRef<str>, points: Vec<(f64, f64)>) -> Self {
        self.add(name.as_ref(), Style::Line, points)
    }

    /// Adds a value that holds from each point to the next.
    pub fn steps(self, name: impl AsRef<str>, points: Vec<(f64, f64)>) -> Self {
        self.add(name.as_ref(), Style::Steps, points)
    }

    /// Adds separate points.
    pub fn dots(self, name: impl AsRef<str>, points: Vec<(f64, f64)>) -> Self {
        self.add(name.as_ref(), Style::Dots, points)
    }

    fn add(mut self, name: &str, style: Style, points: Vec<(f64, f64)>) -> Self {
        self.series.push((escape(name), style, points));
        self
    }

    /// The picture, which can stand alone or in a page.
    pub fn svg(&self) -> String {
        let points = || self.series.iter().flat_map(|(_, _, points)| points);
        let x = Axis::over(points().map(|point| point.0), self.logarithmic[0], LEFT, RIGHT);
        let y = Axis::over(points().map(|point| point.1), self.logarithmic[1], BOTTOM, TOP);
        let (title, [x_label, y_label]) = (&self.title, &self.labels);
        let height = BOTTOM + 60.0 + 20.0 * self.series.len().div_ceil(2) as f64;
        let mut svg = format!(
            "<svg xmlns=\"http://www.w3.org/2000/svg\" viewBox=\"0 0 {WIDTH} {height}\" width=\"{WIDTH}\" role=\"img\" \
             font-family=\"sans-serif\" font-size=\"13\" fill=\"#1c2330\"><title>{title}</title>\n\
             <rect width=\"100%\" height=\"100%\" fill=\"#fff\"/>\n\
             <text x=\"{LEFT}\" y=\"20\" font-weight=\"bold\">{title}</text>\n\
             <text x=\"405\" y=\"368\" text-anchor=\"middle\">{x_label}</text>\n\
             <text transform=\"translate(14 183) rotate(-90)\" text-anchor=\"middle\">{y_label}</text>\n"
        );
        for (at, text) in x.ticks() {
            let _ = writeln!(
                svg,
                "<path d=\"M{at:.1} {TOP}V{BOTTOM}\" stroke=\"#dde1e8\"/><text x=\"{at:.1}\" y=\"348\" text-anchor=\"middle\">{text}</text>"
            );
        }
        for (at, text) in y.ticks() {
            let _ = writeln!(
                svg,
                "<path d=\"M{LEFT} {at:.1}H{RIGHT}\" stroke=\"#dde1e8\"/><text x=\"64\" y=\"{at:.1}\" dy=\"4\" text-anchor=\"end\">{text}</text>"
            );
        }
        for (index, ((name, style, points), colour)) in
            self.series.iter().zip(COLOURS.iter().cycle()).enumerate()
        {
            let thinned =
                points.iter().step_by(points.len().div_ceil(MAX_POINTS).max(1)).chain(points.last());
            let mut path = String::new();
            for (x, y) in thinned.filter_map(|point| Some((x.place(point.0)?, y.place(point.1)?))) {
                let _ = match style {
                    _ if path.is_empty() || *style == Style::Dots => write!(path, "M{x:.1} {y:.1}h0"),
                    Style::Steps => write!(path, "H{x:.1}V{y:.1}"),
                    _ => write!(path, "L{x:.1} {y:.1}"),
                };
            }
            let width = match style {
                Style::Dots if points.len() > 100 => 3,
                Style::Dots => 9,
                _ => 2,
            };
            let (left, top) = (LEFT + 335.0 * (index % 2) as f64, BOTTOM + 62.0 + 20.0 * (index / 2) as f64);
            let _ = writeln!(
                svg,
                "<path d=\"{path}\" fill=\"none\" stroke=\"{colour}\" stroke-width=\"{width}\" stroke-linecap=\"round\"/>\n\
                 <circle cx=\"{left}\" cy=\"{top}\" r=\"5\" fill=\"{colour}\"/><text x=\"{left}\" y=\"{top}\" dx=\"10\" dy=\"4\">{name}</text>"
            );
        }
        svg + "</svg>"
    }
}

/// Maps values to the picture. For a logarithmic axis, `low`, `high` and `step` are exponents of ten.
struct Axis {
    logarithmic: bool,
    low: f64,
    high: f64,
    step: f64,
    from: f64,
    to: f64,
}

impl Axis {
    /// The shortest axis with round ends that holds the values and, if it is linear, zero.
    fn over(values: impl Iterator<Item = f64>, logarithmic: bool, from: f64, to: f64) -> Self {
        let values =
            values.filter_map(|value| scale(value, logarithmic)).chain((!logarithmic).then_some(0.0));
        let (low, high) = values
            .map(|value| (value, value))
            .reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)))
            .unwrap_or_default();
        let rough = if high > low { (high - low) / 7.0 } else { 1.0 };
        let decade = 10f64.powf(rough.log10().floor());
        let round = [1.0, 2.0, 5.0].map(|factor| factor * decade).into_iter().find(|&step| step >= rough);
        let step = if logarithmic { rough.ceil() } else { round.unwrap_or(10.0 * decade) };
        let low = (low / step).floor() * step;
        Self { logarithmic, low, high: ((high / step).ceil() * step).max(low + step), step, from, to }
    }

    fn place(&self, value: f64) -> Option<f64> {
        Some(
            self.from
                + (scale(value, self.logarithmic)? - self.low) / (self.high - self.low)
                    * (self.to - self.from),
        )
    }

    fn ticks(&self) -> impl Iterator<Item = (f64, String)> {
        let steps = (0..12).map(|count| self.low + f64::from(count) * self.step);
        let values = steps.take_while(|&at| at < self.high + self.step / 2.0);
        values
            .map(|at| if self.logarithmic { 10f64.powf(at) } else { at })
            .filter_map(|value| Some((self.place(value)?, short(value))))
    }
}

fn scale(value: f64, logarithmic: bool) -> Option<f64> {
    Some(if logarithmic { value.log10() } else { value }).filter(|scaled| scaled.is_finite())
}

/// A round number in few characters.
fn short(value: f64) -> String {
    let units = [(1e9, "G"), (1e6, "M"), (1e4, "k")];
    let (size, unit) = units.into_iter().find(|&(least, _)| value.abs() >= least).unwrap_or((1.0, ""));
    let digits = format!("{:.7}", value / if unit == "k" { 1e3 } else { size });
    format!("{}{unit}", digits.trim_end_matches('0').trim_end_matches('.'))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ticks(values: &[f64], logarithmic: bool) -> Vec<String> {
        Axis::over(values.iter().copied(), logarithmic, 0.0, 1.0).ticks().map(|(_, text)| text).collect()
    }

    #[test]
    fn axes_end_on_round_numbers() {
        assert_eq!(ticks(&[0.07, 0.29], false), ["0", "0.05", "0.1", "0.15", "0.2", "0.25", "0.3"]);
        assert_eq!(ticks(&[0.0, 30.0, 20_000.0], true), ["10", "100", "1000", "10k", "100k"]);
    }

    #[test]
    fn no_points_and_impossible_points_still_draw() {
        let svg = Plot::new("", "", "").log_y().line("", vec![]).steps("", vec![(f64::NAN, 0.0)]).svg();
        assert!(!svg.contains("NaN") && !svg.contains("inf"));
    }
}
