//! Changes to the tenants of a running shaper.

use std::io::ErrorKind;

use anyhow::{Result, anyhow, bail, ensure};
use pacer_config::table::{Source, read_text};

use super::Supervisor;
use crate::Failure;
use crate::admin::Change;
use crate::admin::live::Refusal;
use crate::config::{Config, Origin};

impl Supervisor<'_> {
    /// Says what was done. An error that holds a [`Failure`] means that the shaper is lost.
    pub(super) async fn apply_change(&mut self, change: Change) -> Result<String> {
        match change {
            Change::Add(name, settings) => self.add(&name, settings).await,
            Change::Put(name, settings) => self.put(&name, settings).await,
            Change::Remove(name) => self.remove(&name).await,
            Change::Reload => self.reload().await,
        }
    }

    async fn add(&mut self, name: &str, settings: toml::Table) -> Result<String> {
        ensure!(
            !self.live_tenants.contains(name),
            "tenant `{name}` exists already; to change it, remove it and add it again"
        );
        self.serve_live(name, settings).await
    }

    /// Any error but the loss of the shaper is a [`Refusal`].
    async fn put(&mut self, name: &str, settings: toml::Table) -> Result<String> {
        let before = self.tenants.admission(name);
        self.serve_live(name, settings).await.map_err(|error| {
            if error.is::<Failure>() {
                return error;
            }
            let interrupted = before.is_some() && before != self.tenants.admission(name);
            Refusal { reason: format!("{error:#}"), interrupted }.into()
        })
    }

    /// The settings are saved only once they are served, and are taken back if either step fails.
    async fn serve_live(&mut self, name: &str, settings: toml::Table) -> Result<String> {
        let verb = if self.live_tenants.contains(name) { "changed" } else { "added" };
        let live_tenants = self.live_tenants.with(name, settings);
        let new = live_tenants.apply(self.config.clone())?;
        self.check_move(name, &new)?;
        let old = std::mem::replace(&mut self.config, new);
        let outcome = async {
            self.sync_tenants().await?;
            match self.tenants.refusals().find(|(tenant, _)| tenant.name == name) {
                Some((_, refusal)) => bail!(refusal),
                None => live_tenants.save(),
            }
        };
        if let Err(error) = outcome.await {
            self.config = old;
            if !error.is::<Failure>() {
                self.sync_tenants().await?;
            }
            return Err(error);
        }
        self.live_tenants = live_tenants;
        let report = self.tenants.report(&[]).into_iter().find(|tenant| tenant.name == name);
        let address = report.ok_or_else(|| anyhow!("tenant {name} is not there"))?.address;
        let socket = self.run_dir.tenant_socket(name);
        Ok(format!(
            "{verb} tenant {name}: its clients dial UDP {address}, and its guest joins at {}",
            socket.display()
        ))
    }

    /// Tries a hosted tenant's new address before it gives up its old one, and its tunnels.
    fn check_move(&self, name: &str, new: &Config) -> Result<()> {
        let address = |config: &Config| {
            config.tenants.iter().find(|tenant| tenant.name == name).map(|tenant| tenant.dialled())
        };
        let (Some(from), Some(to), None) = (address(&self.config), address(new), &new.vm) else {
            return Ok(());
        };
        match pacer_hosted::bind_udp(&[to]) {
            // The tenant may be in its own way.
            Err(error) if error.kind() == ErrorKind::AddrInUse && from.port() == to.port() => Ok(()),
            bound => bound.map(drop).map_err(|error| anyhow!("cannot serve tenant {name}: {error}")),
        }
    }

    async fn remove(&mut self, name: &str) -> Result<String> {
        let tenants = &self.config.tenants;
        match tenants.iter().find(|tenant| tenant.name == name).map(|tenant| tenant.origin) {
            None => bail!("there is no tenant `{}`; see `pacer tenant list`", name.escape_debug()),
            Some(Origin::File) => {
                let path = self.path.display();
                bail!("tenant `{name}` is defined in {path}; delete it there, and run `pacer shaper reload`")
            }
            Some(Origin::Live) => {}
        }
        if let Some(child) = tenants.iter().find(|tenant| tenant.parent.as_deref() == Some(name)) {
            bail!("tenant `{name}` is the parent of `{}`; remove that first", child.name);
        }
        let live_tenants = self.live_tenants.without(name);
        let config = live_tenants.apply(self.config.clone())?;
        live_tenants.save()?;
        (self.live_tenants, self.config) = (live_tenants, config);
        self.sync_tenants().await?;
        Ok(format!("removed tenant {name}"))
    }

    async fn reload(&mut self) -> Result<String> {
        let (config, same_settings) =
            self.reread().map_err(|error| anyhow!("{error:#} (nothing has changed)"))?;
        self.config = config;
        self.sync_tenants().await?;
        let path = self.path.display();
        let refusals: Vec<_> = self.tenants.refusals().map(|(_, refusal)| refusal).collect();
        ensure!(refusals.is_empty(), "reloaded {path}, but {}", refusals.join("; and "));
        let rest = if same_settings {
            ""
        } else {
            ": only its tenants; the rest needs a restart of `pacer shaper run`"
        };
        Ok(format!("reloaded {path}{rest}"))
    }

    /// The settings in force with the file's present tenants, and whether the file's settings are the same.
    fn reread(&self) -> Result<(Config, bool)> {
        let (path, text) = (self.path.as_path(), read_text(&self.path)?);
        let (file, additions) = Config::parse_with_additions(&text, path)?;
        let mut file = Config { tenants: Vec::new(), ..file };
        let running = Config { tenants: Vec::new(), ..self.config.clone() };
        ensure!(
            file.vm.as_ref().map(|vm| &vm.network) == running.vm.as_ref().map(|vm| &vm.network),
            "{}: another network needs a restart of `pacer shaper run`",
            path.display()
        );
        if let Some((new, old)) = file.vm.as_mut().zip(running.vm.as_ref()) {
            new.accel = new.accel.or(old.accel);
        }
        let same_settings = file == running && additions == self.additions;
        let config =
            self.live_tenants.apply(running.with_tenants(Source { path, text: &text }, Origin::File)?);
        Ok((
            config.map_err(|error| error.context("the live tenants do not go with this file"))?,
            same_settings,
        ))
    }

    /// Brings the shaper's tenants into line with the configuration.
    async fn sync_tenants(&mut self) -> Result<(), Failure> {
        let shaper = self.shaper.as_mut().ok_or_else(|| anyhow!("no shaper is running"))?;
        self.tenants.reconcile(&self.config.tenants, self.run_dir, Some(shaper)).await?;
        self.tenants.admit(shaper).await
    }
}
