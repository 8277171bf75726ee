//! A provider's hosted shaper: the guests and the commands of another version, and the state that it stores.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use pacer_rig::admin::Admin;
use pacer_rig::pacer::{Endpoint, Pacer};
use pacer_rig::process::Process;
use pacer_rig::scratch::Scratch;
use serde_json::{Value, json};

use crate::Versions;
use crate::compare::{json, same_keys, same_values};
use crate::tunnel::{self, ROUND_TRIP, Site};

/// A live tenant with every setting that applies to a hosted shaper.
const ADD_TENANT: &str = "tenant add live --address 127.0.0.1 --port 0 --user root --group root --outward --parent site \
    --min-spacing 150us --interval 20ms --max-rate 12345 --tunnels 3 --exchanges 7 --classes 21 --memory 24M";

/// Writes a `shaper.toml` into a directory of its own.
fn configure(scratch: &Scratch) -> Result<PathBuf> {
    let file = scratch.path("provider").join("shaper.toml");
    fs::create_dir(file.with_file_name(""))?;
    fs::write(&file, include_str!("../files/shaper-hosted.toml"))?;
    Ok(file)
}

/// A running `pacer shaper run`.
struct Supervisor<'a> {
    process: Process,
    admin: Admin<'a>,
    scratch: &'a Scratch,
}

impl<'a> Supervisor<'a> {
    fn start(scratch: &'a Scratch, pacer: &'a Pacer, file: &Path) -> Result<Self> {
        let admin = Admin { pacer, file: file.into() };
        let mut process = Process::spawn(scratch, "shaper", &mut admin.command("shaper run"))?;
        process.wait_for_line("ready: ")?;
        Ok(Self { process, admin, scratch })
    }

    fn socket(&self, tenant: &str) -> PathBuf {
        self.admin.file.with_file_name(format!("sockets/{tenant}.sock"))
    }

    /// Starts `guest`'s server as the tenant `site`.
    fn serve(&self, guest: &Pacer, site: &Site<'_>, classes: &str) -> Result<Endpoint> {
        let mut serve = guest.command();
        serve
            .args(["serve", "--to", &site.backend.local_addr()?.to_string(), "--shaper"])
            .arg(self.socket("site"));
        serve.arg("--key").arg(&site.key).arg("--classes").arg(self.scratch.write("classes.toml", classes)?);
        guest.start(self.scratch, "serve", &mut serve)
    }

    /// Has `admin` drain the shaper, which writes the last usage records.
    fn drain(mut self, admin: &Admin<'_>) -> Result<()> {
        admin.run("shaper drain --timeout 100ms")?;
        let status = self.process.wait()?;
        ensure!(status.success(), "the supervisor ended with {status}");
        Ok(())
    }
}

/// The attach protocol and the region's ABI, from a server's side and from a client's.
pub(crate) fn tunnels(scratch: &Scratch, guest: &Pacer, provider: &Pacer) -> Result<()> {
    let (supervisor, site) =
        (Supervisor::start(scratch, provider, &configure(scratch)?)?, Site::new(scratch, guest)?);
    let server = supervisor.serve(guest, &site, &tunnel::classes())?;
    site.converse(&site.connect(provider, &server, &[])?, ROUND_TRIP)?;

    let mut outward = guest.connect(server.address, &site.key);
    outward.args(["--class", "steady", "--shaper"]).arg(supervisor.socket("caller"));
    site.transfer(&guest.dial(scratch, &mut outward)?)
}

/// The release's shaper serves each class at one rate, and `serve` says so.
pub(crate) fn options(&Versions { released, today, scratch }: &Versions<'_>) -> Result<()> {
    let (supervisor, site) =
        (Supervisor::start(scratch, released, &configure(scratch)?)?, Site::new(scratch, today)?);
    let mut server = supervisor.serve(today, &site, &tunnel::classes_with_options())?;
    server.process.wait_for_line("is too old for `phases`")?;
    site.transfer(&site.connect(today, &server, &["--class", "steady"])?)
}

/// The protocol of `admin.socket`. An upgrade replaces the command while the old supervisor runs.
pub(crate) fn commands(scratch: &Scratch, command: &Pacer, provider: &Pacer) -> Result<()> {
    let file = configure(scratch)?;
    let (supervisor, admin) = (Supervisor::start(scratch, provider, &file)?, Admin { pacer: command, file });
    admin.run(ADD_TENANT)?;
    admin.run("shaper reload")?;
    let live = admin.tenant("live")?;
    ensure!(
        live["terms"]["max_rate"] == 12345 && live["terms"]["exchanges"] == 7,
        "the tenant was added as {live}"
    );
    admin.run("tenant remove live")?;
    ensure!(supervisor.admin.tenant("live")?.is_null(), "the tenant was not removed");
    supervisor.drain(&admin)
}

/// The release runs a shaper, adds a tenant and carries traffic. Then today's takes over its directories.
pub(crate) fn stored_state(&Versions { released, today, scratch }: &Versions<'_>) -> Result<()> {
    let (file, site) = (configure(scratch)?, Site::new(scratch, released)?);
    let [old, new] = [released, today].map(|pacer| Admin { pacer, file: file.clone() });
    // Each change rewrites tenants.toml, so today's run also shows any setting that it failed to read.
    let run = |admin: &Admin<'_>, changes: &[&str]| -> Result<[Value; 3]> {
        let supervisor = Supervisor::start(scratch, admin.pacer, &file)?;
        changes.iter().try_for_each(|change| admin.run(change).map(drop))?;
        let server = supervisor.serve(admin.pacer, &site, &tunnel::classes())?;
        site.transfer(&site.connect(admin.pacer, &server, &["--class", "steady"])?)?;
        let stored: Value = toml::from_str(&fs::read_to_string(file.with_file_name("kept/tenants.toml"))?)?;
        let tenants = json!({ "in force": tenant_terms(admin)?, "tenants.toml": stored["tenant"] });
        let outputs = [tenants, json(&mut admin.command("tenant list"))?, admin.status()?];
        supervisor.drain(admin).and(Ok(outputs))
    };

    let [old_terms, old_list, old_status] = run(&old, &[ADD_TENANT])?;
    let usage = json(&mut old.command("usage"))?;
    let sent = usage["tenants"][0]["cells_sent"].as_u64().filter(|&cells| cells > 0);
    let sent = sent.with_context(|| format!("the release recorded no usage: {usage}"))?;
    let usage_today = json(&mut new.command("usage")).context("usage records")?;
    same_values(&usage, &usage_today).context("usage records")?;
    same_values(&old.run("usage --csv")?.into(), &new.run("usage --csv")?.into()).context("usage --csv")?;

    let [terms, list, status] =
        run(&new, &["tenant add brief --address 127.0.0.1 --port 0", "tenant remove brief"])
            .context("today's shaper with the release's directories")?;
    same_values(&old_terms, &terms).context("the tenants of shaper.toml and tenants.toml")?;
    same_keys(&old_list, &list).context("tenant list --json")?;
    same_keys(&old_status, &status).context("shaper status --json")?;
    let total = json(&mut new.command("usage"))?["tenants"][0].take();
    ensure!(
        total["cells_sent"].as_u64() > Some(sent) && total["tunnels"].as_u64() >= Some(2),
        "today's usage was not added to the release's {usage}: {total}"
    );
    Ok(())
}

/// Starts a shaper, and returns its tenants' terms.
pub(crate) fn terms_in_force(scratch: &Scratch, pacer: &Pacer, file: &Path) -> Result<Value> {
    tenant_terms(&Supervisor::start(scratch, pacer, file)?.admin)
}

/// Each tenant's quotas and owners, by its name.
fn tenant_terms(admin: &Admin<'_>) -> Result<Value> {
    let mut all = Value::Null;
    for mut tenant in admin.tenants()? {
        ensure!(tenant["fault"].is_null(), "a tenant is not served: {tenant}");
        let terms = tenant["terms"].take();
        all[tenant["name"].as_str().context("a tenant has no name")?] = terms;
    }
    Ok(all)
}
