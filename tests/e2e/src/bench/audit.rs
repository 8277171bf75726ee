//! `pacer audit` on real captures of one class's objects: unshaped, through Pacer, and with a planted leak.

use std::fmt::Write;
use std::fs;
use std::net::SocketAddr;

use anyhow::{Result, ensure};
use pacer_build::workspace;
use pacer_rig::audit::Audit;
use pacer_rig::http::Page;
use pacer_rig::netns::{Link, Namespace};
use pacer_rig::nginx::{Nginx, Scheme};
use pacer_rig::pacer::Pacer;
use pacer_rig::rig::Rig;

/// Generated bodies with the sizes of pages and of video segments, which 200 cells hold.
const OBJECTS: [Page; 8] = [
    Page::new("/page-1.html", 118_000, 0),
    Page::new("/page-2.html", 118_400, 0),
    Page::new("/page-3.html", 143_000, 0),
    Page::new("/page-4.html", 171_000, 0),
    Page::new("/video-1.m4s", 152_000, 0),
    Page::new("/video-2.m4s", 197_000, 0),
    Page::new("/video-3.m4s", 224_000, 0),
    Page::new("/video-4.m4s", 229_000, 0),
];

/// The classes differ in nothing but 200 µs of delay.
fn classes() -> String {
    let class = |name: &str, delay: u32, rest: &str| {
        format!("[class.{name}]\ndelay = \"{delay}us\"\nspacing = \"100us\"\ncells = 200\n{rest}\n")
    };
    class("default", 40_000, "indicator_at = \"35ms\"")
        + &class("prompt", 40_000, "nameable = true")
        + &class("late", 40_200, "nameable = true")
}

/// Measures, and prints the figures.
pub fn run(pacer: &Pacer) -> Result<()> {
    let results = Rig::with(pacer, |rig| {
        let _nginx = Nginx::start(rig.scratch, &rig.link.server, &OBJECTS)?;
        let (origin, by_path) = (Scheme::Http.address(), |page: &Page| &page.path[1..]);
        let plain = audit(rig, &rig.link.server, origin, ("lo", origin.port()), 20, by_path)?;
        rig.set_shaper_settings("epoch = \"100us\"");
        let shaped = through_pacer(rig, |_| "prompt", 30, by_path)?;
        // Both labels have pages and videos, large and small.
        let class = |page: &Page| {
            if page.path.contains("-2.") || page.path.contains("-3.") { "late" } else { "prompt" }
        };
        let planted = through_pacer(rig, class, 13, class)?;
        Ok([("Unshaped", plain), ("Through Pacer", shaped), ("With a planted leak of 200 µs", planted)])
    })?;

    println!("pacer audit: balanced accuracy");
    for (name, result) in &results {
        println!("  {name:<30} {result}");
    }
    let [plain, shaped, planted] = results.each_ref().map(|(_, result)| result);
    ensure!(plain.accuracy >= 0.95, "the audit should tell unshaped objects apart 95% of the time");
    shaped.expect("Pacer", "pass")?;
    planted.expect("the planted leak", "leak")?;
    fs::write(workspace::root().join("docs/evaluation/audit.svg"), picture(&results)?)?;
    println!("  drawn in docs/evaluation/audit.svg");
    Ok(())
}

type Naming = fn(&Page) -> &'static str;

fn through_pacer(rig: &Rig, class: Naming, rounds: u32, label: Naming) -> Result<Audit> {
    let map = OBJECTS.map(|page| format!("{} {}\n", page.path, class(&page))).concat();
    let mut serve = rig.server_command(Scheme::Http.address(), &classes())?;
    serve.arg("--map").arg(rig.scratch.write("site.map", format!("# pacer-map 1\n{map}"))?);
    let _server = rig.pacer.start(rig.scratch, "serve", &mut serve)?;
    let client = rig.connect("default")?;
    audit(rig, &rig.link.client, client.address, (Link::DEVICE, rig.address.port()), rounds, label)
}

/// Fetches from `site` on `host`, and watches a port of one of its interfaces.
fn audit(
    rig: &Rig,
    host: &Namespace,
    site: SocketAddr,
    watch: (&str, u16),
    rounds: u32,
    label: Naming,
) -> Result<Audit> {
    let urls = OBJECTS.map(|page| format!("{} http://{site}{}\n", label(&page), page.path)).concat();
    let mut command = rig.pacer.command();
    command.args(["audit", "--gap", "40", "--rounds", &rounds.to_string()]);
    command.args(["--interface", watch.0, "--port", &watch.1.to_string()]);
    command.arg("--urls").arg(rig.scratch.write("urls.txt", urls)?);
    command.arg("--keep").arg(rig.scratch.path("captures"));
    Audit::run(&mut host.enter(&command))
}

/// A confusion matrix for each result, and under it the accuracy against chance.
fn picture(results: &[(&str, Audit)]) -> Result<String> {
    const SIDE: f64 = 176.0;
    let mut svg = String::from(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" viewBox=\"0 0 860 330\" width=\"860\" role=\"img\" \
         font-family=\"sans-serif\" font-size=\"12\" fill=\"#1c2330\">\n\
         <title>What a classifier learns from captures</title>\n<rect width=\"860\" height=\"330\" fill=\"#fff\"/>\n\
         <text x=\"430\" y=\"320\" text-anchor=\"middle\" fill=\"#5a6475\">Rows are what was fetched, and columns are \
         the classifier's guesses. Bars show the 99% interval of its accuracy; the tick is chance.</text>\n",
    );
    for ((name, result), left) in results.iter().zip([100, 380, 650]) {
        let confusion: Vec<Vec<f64>> = serde_json::from_value(result.json["confusion"].clone())?;
        let (cell, verdict) = (SIDE / confusion.len() as f64, &result.verdict);
        let colour = if verdict == "pass" { "#0072b2" } else { "#d55e00" };
        writeln!(svg, "<g transform=\"translate({left} 40)\" text-anchor=\"middle\">")?;
        writeln!(svg, "<text x=\"88\" y=\"-14\" font-size=\"14\" font-weight=\"bold\">{name}</text>")?;
        for (index, row) in confusion.iter().enumerate() {
            let (y, label) = (index as f64 * cell, result.json["labels"][index].as_str().unwrap_or_default());
            writeln!(
                svg,
                "<text x=\"-6\" y=\"{}\" text-anchor=\"end\">{label}</text>",
                y + cell / 2.0 + 4.0
            )?;
            for (column, count) in row.iter().enumerate().filter(|(_, count)| **count > 0.0) {
                let (x, share) = (column as f64 * cell, count / row.iter().sum::<f64>());
                writeln!(
                    svg,
                    "<path d=\"M{x} {y}h{cell}v{cell}H{x}z\" fill=\"{colour}\" opacity=\"{share:.2}\"/>"
                )?;
            }
        }
        let shares = result.percents();
        let [at, low, high, chance] = shares.map(|percent| percent * SIDE / 100.0);
        writeln!(
            svg,
            "<path d=\"M0 0h{SIDE}v{SIDE}H0zM0 198h{SIDE}\" fill=\"none\" stroke=\"#b8bfcc\"/>\n\
             <path d=\"M{low:.1} 198H{high:.1}\" stroke=\"{colour}\" stroke-width=\"8\" opacity=\"0.4\"/>\n\
             <circle cx=\"{at:.1}\" cy=\"198\" r=\"4\" fill=\"{colour}\"/>\n\
             <path d=\"M{chance:.1} 189v18\" stroke=\"#1c2330\"/>\n\
             <text x=\"88\" y=\"228\" font-size=\"14\" font-weight=\"bold\" fill=\"{colour}\">{:.1}% right: {verdict}</text>\n\
             <text x=\"88\" y=\"246\">chance is {:.1}%</text></g>",
            shares[0], shares[3]
        )?;
    }
    Ok(svg + "</svg>\n")
}
