//! The `[shaper]` table, and the files that have one.

use std::collections::BTreeSet;
use std::path::Path;

use pacer_abi::{Class, Geometry};
use pacer_engine::{MAX_CELL_SIZE, MIN_CELL_SIZE, TenantConfig, payload_size};
use pacer_hosted::{MAX_CORES, Options, Settings, allowed_cores};
use serde::{Deserialize, Serialize};
#[cfg(target_os = "linux")]
use {
    pacer_hosted::{Attachment, Shaper},
    std::{io, net::UdpSocket},
};

use crate::table::{Entry, Result, Source};
use crate::text::read_text;
use crate::{ClassSet, classes_file};

const LAST_CORE: usize = 1023;

/// What a server needs besides its keys.
#[derive(Clone, Debug)]
pub struct Config {
    /// The classes on offer, in the file's order and [without their options](ClassSet::flatten).
    pub classes: Vec<Class>,
    /// The settings of the server's hosted shaper.
    pub shaper: ShaperConfig,
}

impl Config {
    /// Reads a classes file, which must hold at least one class.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        Self::parse(&read_text(path.as_ref())?, path)
    }

    /// Reads the text of a classes file. Errors call it `path`.
    pub fn parse(text: &str, path: impl AsRef<Path>) -> Result<Self> {
        let (set, shaper) = ShaperConfig::parse_server(text, path)?;
        Ok(Self { classes: set.flatten(), shaper })
    }
}

/// How to run a hosted shaper for one guest: its settings, and the size of the guest's region.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ShaperConfig {
    /// The shaper's own settings.
    pub settings: Settings,
    /// What a server on Linux asks for beyond those.
    #[serde(default)]
    pub options: Options,
    /// The most tunnels that may be up at once.
    pub tunnels: u32,
    /// The most exchanges that may run at once.
    pub lanes: u32,
    /// The most cells that one exchange may have queued or in flight. A power of two.
    pub depth: u32,
    /// The number of cell buffers, which all exchanges share.
    pub cells: u32,
    /// Whether the guest dials, as a client does.
    outward: bool,
    /// Whether a client on Linux has asked for the portable shaper.
    #[serde(skip)]
    portable: bool,
}

impl ShaperConfig {
    /// The defaults for a server that has its shaper to itself.
    pub fn server() -> Self {
        Self { tunnels: 16_384, cells: 32_768, ..Self::provider() }
    }

    /// The defaults for each of a provider's tenants.
    pub fn provider() -> Self {
        Self::new(Settings::server(), false)
    }

    /// The defaults for a client. It has one tunnel, and sends far less than a server.
    pub fn client() -> Self {
        Self { tunnels: 4, lanes: 128, depth: 1024, cells: 2048, ..Self::new(Settings::client(), true) }
    }

    /// Reads the whole text of a classes file: its `[shaper]` table over a server's defaults, and the rest. Errors call
    /// it `path`.
    pub fn parse_server(text: &str, path: impl AsRef<Path>) -> Result<(ClassSet, Self)> {
        let (source, mut shaper) = (Source { path: path.as_ref(), text }, Self::server());
        let set = classes_file::parse(source, |entry| shaper.read(entry))?;
        Ok((classes_file::require_class(source, set)?, shaper))
    }

    /// Reads a file's `[shaper]` table over a client's defaults. Classes in it are checked but not
    /// used, since a client learns its class from the server.
    pub fn load_client(path: impl AsRef<Path>) -> Result<Self> {
        let (path, mut shaper) = (path.as_ref(), Self::client());
        classes_file::parse(Source { path, text: &read_text(path)? }, |entry| shaper.read(entry))?;
        Ok(shaper)
    }

    /// For `count` clients that share one shaper. Each gets the `tunnels`, `lanes` and `cells` that one would have.
    #[must_use]
    pub fn for_tunnels(self, count: u32) -> Self {
        let [tunnels, lanes, cells] =
            [self.tunnels, self.lanes, self.cells].map(|each| each.saturating_mul(count));
        Self { tunnels, lanes, cells, ..self }
    }

    fn new(settings: Settings, outward: bool) -> Self {
        let Geometry { tunnels, lanes, depth, cells, .. } = hosted_geometry(&settings);
        Self { settings, options: Options::default(), tunnels, lanes, depth, cells, outward, portable: false }
    }

    /// Starts the shaper's threads in this process, with one guest whose packets use `socket`.
    #[cfg(target_os = "linux")]
    pub fn start(&self, socket: UdpSocket) -> io::Result<(Shaper, Attachment)> {
        let shaper = Shaper::start_with(self.settings.clone(), self.options.clone())?;
        let (_, attachment) = shaper.add_tenant(socket, self.tenant())?;
        Ok((shaper, attachment))
    }

    /// Whether a client runs the [portable shaper](pacer_hosted::portable), as it always does on Windows and macOS.
    pub fn is_portable(&self) -> bool {
        self.portable || !cfg!(target_os = "linux")
    }

    /// The limits of a guest.
    pub fn tenant(&self) -> TenantConfig {
        TenantConfig { outward: self.outward, ..TenantConfig::new(self.geometry()) }
    }

    fn geometry(&self) -> Geometry {
        let Self { tunnels, lanes, depth, cells, .. } = *self;
        Geometry { tunnels, lanes, depth, cells, ..hosted_geometry(&self.settings) }
    }

    /// Overrides the settings that the table gives.
    pub fn read(&mut self, entry: &Entry<'_>) -> Result<()> {
        let mut table = entry.table("[shaper]")?;
        let settings = &mut self.settings;
        let engine = &mut settings.engine;
        table.set("cell_size", &mut engine.cell_size, |entry| {
            entry.number(MIN_CELL_SIZE as u64..=MAX_CELL_SIZE as u64)
        })?;
        table.set("epoch", &mut engine.epoch, Entry::duration)?;
        table.set("batch_limit", &mut engine.batch_limit, Entry::count)?;
        table.set("heartbeat", &mut engine.heartbeat, Entry::duration)?;
        table.set("ack_delay", &mut engine.ack_delay, Entry::duration)?;
        table.set("guest_delay", &mut engine.guest_delay, Entry::duration)?;
        table.set("handshake_delay", &mut engine.handshake_delay, Entry::duration)?;
        table.set("renew_after", &mut engine.renew_after, Entry::duration)?;
        table.set("renew_packets", &mut engine.renew_packets, Entry::count)?;
        // Where only one of the two is given, the other's default moves to keep margin <= max_margin.
        let margin = table.take("margin", Entry::duration)?;
        settings.max_margin = settings.max_margin.max(margin.unwrap_or(0));
        table.set("max_margin", &mut settings.max_margin, Entry::duration)?;
        settings.margin = margin.unwrap_or(settings.margin.min(settings.max_margin));
        let core = table.take("core", read_core)?;
        settings.core = core.unwrap_or(settings.core);
        if !self.outward
            && let Some(mut cores) = table.take("cores", |entry| read_cores(entry, core.is_some()))?
        {
            (settings.core, self.options.more_cores) = (Some(cores.remove(0)), cores);
        }
        table.set("xdp", &mut self.options.xdp, |entry| read_interface(entry, self.outward).map(Some))?;
        table.set("realtime", &mut settings.realtime, Entry::flag)?;
        table.set("spin", &mut settings.spin, Entry::flag)?;
        table.set("offload", &mut settings.offload, Entry::flag)?;
        if self.outward {
            table.set("portable", &mut self.portable, Entry::flag)?;
        } else {
            table.set("launch_time", &mut self.options.launch_time, Entry::flag)?;
        }
        table.set("tunnels", &mut self.tunnels, Entry::count)?;
        table.set("lanes", &mut self.lanes, Entry::count)?;
        table.set("depth", &mut self.depth, Entry::count)?;
        table.set("cells", &mut self.cells, Entry::count)?;
        table.finish("in [shaper]")?;

        self.settings
            .validate()
            .and(self.options.validate())
            .map_err(|error| entry.error(format!("[shaper]: {error}")))?;
        let words = self.geometry().words().map_err(|error| entry.error(format!("[shaper]: {error}")))?;
        pacer_hosted::check_region_size(words).map_err(|error| entry.error(format!("[shaper]: {error}")))
    }
}

/// Reads a processor's number, or "any" for none.
fn read_core(entry: &Entry<'_>) -> Result<Option<usize>> {
    let expected = format!(r#"a whole number from 0 to {LAST_CORE}, or "any""#);
    (entry.number(0..=LAST_CORE as u64).map(Some))
        .or_else(|_| entry.text(&expected, |text| text.trim().eq_ignore_ascii_case("any").then_some(None)))
}

/// Reads a list as `taskset -c` takes it, or "last N" of the processors that this process may use. The result is not empty.
fn read_cores(entry: &Entry<'_>, has_core: bool) -> Result<Vec<usize>> {
    if has_core {
        return Err(entry.error("`core` and `cores` are both set; remove `core`"));
    }
    let last = |text: &str| text.trim().to_lowercase().strip_prefix("last ")?.trim().parse::<usize>().ok();
    if let Ok(count @ 1..=MAX_CORES) = entry.text("", last) {
        let mut allowed = allowed_cores();
        let Some(spare) = allowed.len().checked_sub(count) else {
            let problem =
                format!("`cores` asks for {count} processors, and this process may use {}", allowed.len());
            return Err(entry.error(format!("{problem}; ask for fewer, or give it more")));
        };
        return Ok(allowed.split_off(spare));
    }
    let range = |item: &str| {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        let (first, last) = (first.trim().parse().ok()?, last.trim().parse().ok()?);
        (first <= last && last <= LAST_CORE).then_some(first..=last)
    };
    let expected = format!(
        r#"up to {MAX_CORES} different processors from 0 to {LAST_CORE}, such as "2,3", "4-7" or "last 2""#
    );
    entry.text(&expected, |text| {
        let ranges: Vec<_> = text.split(',').map(range).collect::<Option<_>>()?;
        let cores: Vec<_> = ranges.into_iter().flatten().take(MAX_CORES + 1).collect();
        (cores.len() <= MAX_CORES && BTreeSet::from_iter(&cores).len() == cores.len()).then_some(cores)
    })
}

/// Reads a name that Linux could give an interface.
fn read_interface(entry: &Entry<'_>, is_client: bool) -> Result<String> {
    if is_client {
        return Err(
            entry.error("`xdp` is for a server, whose address is fixed; remove it from a client's file")
        );
    }
    entry.text(r#"the name of a network interface, such as "eth1""#, |text| {
        let (name, is_allowed) = (text.trim(), |c: char| c.is_ascii_graphic() && !"/:".contains(c));
        ((1..16).contains(&name.len()) && name.chars().all(is_allowed)).then(|| name.to_owned())
    })
}

fn hosted_geometry(settings: &Settings) -> Geometry {
    Geometry::hosted(u32::try_from(payload_size(settings.engine.cell_size)).unwrap_or(u32::MAX))
}
