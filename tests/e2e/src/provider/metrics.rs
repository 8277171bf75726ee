//! The metrics and the alert rules, as Debian's Prometheus and `promtool` read them.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use pacer_build::tools::{PROMETHEUS, PROMTOOL};
use pacer_build::workspace;
use pacer_rig::curl;
use pacer_rig::http::{self, Page};
use pacer_rig::pacer::{NO_REALTIME, Pacer};
use pacer_rig::process::{CommandExt, Process};
use pacer_rig::scratch::Scratch;
use pacer_rig::tcp::{ANY_PORT, Server};
use serde_json::{Value, json};

const CONFIG: &str = "[metrics]\nlisten = '127.0.0.1:0'\n[tenant.alice]\naddress = '127.0.0.1'\nport = 0\n";
const CLASSES: &str =
    "[class.default]\ndelay = '500ms'\nspacing = '1ms'\ncells = 40\nrequest_delay = '100ms'\n";
/// Names that no configuration allows, and the page that the product renders for them.
const HOSTILE: &str = "shaper-vm/control/tests/hostile";

pub(super) fn rules(_: &Pacer, _: &Scratch) -> Result<()> {
    let packaging = workspace::root().join("packaging");
    PROMTOOL.command().args(["check", "rules", "--lint-fatal"]).arg(packaging.join("alerts.yml")).read()?;
    PROMTOOL.command().args(["test", "rules"]).arg(packaging.join("alerts.test.yml")).read().map(drop)
}

pub(super) fn scraped(pacer: &Pacer, scratch: &Scratch) -> Result<()> {
    let file = scratch.write("shaper.toml", format!("{CONFIG}[shaper]\n{NO_REALTIME}"))?;
    let mut run = pacer.command();
    let mut shaper = Process::spawn(scratch, "shaper", run.args(["shaper", "run", "--config"]).arg(&file))?;
    let url = shaper.wait_for_line("metrics are at ")?;
    let target = url.trim_start_matches("http://").trim_end_matches("/metrics").parse()?;
    let hostile = workspace::root().join(HOSTILE);
    let mock = serve_file(&hostile.join("metrics.txt"))?;
    let mut prometheus = Prometheus::start(scratch, target, mock.address)?;
    shaper.wait_for_line("ready")?;
    fetch_a_page(pacer, scratch, &file.with_file_name("run/alice.sock"))?;

    let live = scratch.write("metrics.txt", curl::command().arg(&url).read()?)?;
    for page in [&live, &hostile.join("metrics.txt")] {
        PROMTOOL.command().args(["check", "metrics"]).stdin(File::open(page)?).read()?;
    }
    prometheus.await_series(r#"pacer_shaper_up{job="pacer"} == 1"#)?;
    prometheus.await_series(r#"pacer_tenant_exchanges_total{tenant="alice"} >= 1"#)?;
    prometheus.await_series(r#"pacer_tenant_cells_sent_total{tenant="alice"} >= 40"#)?;

    // A rule on a metric that does not exist would never fire.
    let rules = fs::read_to_string(workspace::root().join("packaging/alerts.yml"))?;
    let words = rules.split(|c: char| !c.is_ascii_lowercase() && c != '_');
    for name in words.filter(|word| word.starts_with("pacer_")).collect::<BTreeSet<_>>() {
        prometheus.await_series(&format!(r#"{name}{{job="pacer"}}"#))?;
    }

    let names: Value = serde_json::from_slice(&fs::read(hostile.join("names.json"))?)?;
    let series = prometheus.await_series(r#"sort(pacer_tenant_cells_sent_total{job="hostile"})"#)?;
    let read: Value = series.iter().map(|series| series["metric"]["tenant"].clone()).collect();
    ensure!(read == names, "Prometheus read the names {names} as {read}");
    Ok(())
}

fn fetch_a_page(pacer: &Pacer, scratch: &Scratch, socket: &Path) -> Result<()> {
    let (page, key) = (Page::new("/", 20_000, 0), pacer.keygen(scratch)?);
    let site = http::serve_locally(&[page])?;
    let mut serve = pacer.command();
    serve.args(["serve", "--to", &site.address.to_string(), "--shaper"]).arg(socket);
    serve.arg("--key").arg(&key).arg("--classes").arg(scratch.write("classes.toml", CLASSES)?);
    let server = pacer.start(scratch, "serve", &mut serve)?;
    let client = pacer.start(scratch, "connect", &mut pacer.connect(server.address, &key))?;
    page.fetch(TcpStream::connect(client.address)?)
}

fn serve_file(path: &Path) -> Result<Server> {
    let body = fs::read_to_string(path)?;
    Server::start(TcpListener::bind(ANY_PORT)?, move |mut stream| {
        BufReader::new(&stream).lines().map_while(Result::ok).find(String::is_empty);
        write!(stream, "HTTP/1.0 200 OK\r\nContent-Type: text/plain; version=0.0.4\r\n\r\n{body}")
    })
}

struct Prometheus {
    process: Process,
    address: SocketAddr,
}

impl Prometheus {
    fn start(scratch: &Scratch, pacer: SocketAddr, hostile: SocketAddr) -> Result<Self> {
        let job = |name, target| json!({ "job_name": name, "static_configs": [{ "targets": [target] }] });
        // JSON is YAML too.
        let config = json!({
            "global": { "scrape_interval": "1s" },
            "rule_files": [workspace::root().join("packaging/alerts.yml")],
            "scrape_configs": [job("pacer", pacer), job("hostile", hostile)],
        });
        let mut command = PROMETHEUS.command();
        command.arg("--config.file").arg(scratch.write("prometheus.yml", config.to_string())?);
        command.arg("--storage.tsdb.path").arg(scratch.path("tsdb")).arg("--web.listen-address=127.0.0.1:0");
        let mut process = Process::spawn(scratch, "prometheus", &mut command)?;
        let address = process.wait_for_line(r#"msg="Listening on" address="#)?;
        process.wait_for_line("ready to receive")?;
        Ok(Self { address: address.parse().context("Prometheus logged no address")?, process })
    }

    /// Waits until a query finds something.
    fn await_series(&mut self, query: &str) -> Result<Vec<Value>> {
        let url = format!("http://{}/api/v1/query", self.address);
        self.process.wait_for(query, |_| {
            let answer = curl::command()
                .args([&url, "--get", "--data-urlencode", &format!("query={query}")])
                .read()?;
            let answer: Value = serde_json::from_str(&answer)?;
            Ok(answer["data"]["result"].as_array().filter(|series| !series.is_empty()).cloned())
        })
    }
}
