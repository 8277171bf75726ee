//! The `[tenant.NAME]` tables.

use std::net::{IpAddr, SocketAddr, SocketAddrV4};

use pacer_abi::Name;
use pacer_admin::Cidr;
use pacer_config::table::{Entry, Result};
use pacer_engine::TenantConfig;
use serde::{Deserialize, Serialize};

use super::quota::{self, Quota};
use super::vm::USER_GATEWAY;
use super::{Config, Network, Vm, read_account};

const DEFAULT_PORT: u16 = 7443;

/// Where a tenant is defined, and so how it is changed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Origin {
    /// In `shaper.toml`.
    #[default]
    File,
    /// By `pacer tenant add`.
    Live,
}

/// One tenant.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tenant {
    /// Its name, which is safe as a file's.
    pub name: String,
    /// Its first address.
    pub address: Cidr,
    /// Its IPv6 address, if the first is IPv4. Only the VM takes two.
    pub second_address: Option<Cidr>,
    /// Its UDP port. For the hosted shaper, 0 picks a free one.
    pub port: u16,
    /// With user networking, the host's address that leads to it.
    pub forward: Option<SocketAddrV4>,
    /// The tenant whose requests start this one's anchored exchanges: the same guest, at another socket.
    pub parent: Option<String>,
    /// The Unix user who may use its socket, by name or number.
    pub user: Option<String>,
    /// The Unix group whose members may.
    pub group: Option<String>,
    /// The layout of its region, and what its guest may do.
    pub limits: TenantConfig,
    /// The most bytes that it costs, in its region and in the shaper's heap.
    pub memory: usize,
    /// Where it is defined.
    pub origin: Origin,
}

impl Tenant {
    /// The UDP address that its clients dial.
    pub fn dialled(&self) -> SocketAddr {
        self.forward.map_or((self.address.address(), self.port).into(), SocketAddr::V4)
    }

    pub(crate) fn addresses(&self) -> impl Iterator<Item = Cidr> {
        [self.address].into_iter().chain(self.second_address)
    }

    pub(super) fn read(entry: &Entry<'_>, config: &Config, origin: Origin) -> Result<Self> {
        let (name, vm, others) = (entry.name, config.vm.as_ref(), &config.tenants);
        if !is_name(name) {
            let rule = "1 to 32 letters, digits, dashes and underscores, with no dash first";
            return Err(entry.error(format!("rename `{}`: a tenant's name is {rule}", name.escape_debug())));
        }
        let user_networking = vm.is_some_and(|vm| vm.network == Network::User);
        let mut table = entry.table("[tenant.alice]")?;
        let v4 = table.take("address", |entry| read_address(entry, vm, true))?;
        let v6 = table.take("address6", |entry| read_address(entry, vm, false))?;
        let port = table.take("port", |entry| entry.number(u64::from(vm.is_some())..=u16::MAX.into()))?;
        let forward = table.take("forward", |entry| {
            if !user_networking || v4.is_none() {
                return Err(entry.error(r#"`forward` needs network = "user" and an `address`; remove it"#));
            }
            entry.text(r#"an IPv4 address and a port, such as "127.0.0.1:7443""#, |text| {
                text.trim().parse().ok().filter(|address: &SocketAddrV4| address.port() != 0)
            })
        })?;
        let min_spacing = table.take("min_spacing", Entry::duration)?.unwrap_or(0);
        let interval = table.take("interval", |entry| {
            let (interval, engine) = (entry.duration()?, &config.shaper.settings.engine);
            engine.validate_interval(interval).and(Ok(interval)).map_err(|rule| entry.error(rule.to_string()))
        })?;
        let parent = table.take("parent", |entry| {
            let is_parent =
                |text: &str| others.iter().any(|other| other.name == text && other.parent.is_none());
            entry.text("the name of an earlier tenant that has no parent itself", |text| {
                is_parent(text).then(|| text.to_owned())
            })
        })?;
        let outward = table.take("outward", Entry::flag)?.unwrap_or(parent.is_some());
        let (user, group) = (table.take("user", read_account)?, table.take("group", read_account)?);
        let quota = Quota::read(&mut table)?;
        table.finish(&format!("in [tenant.{name}]"))?;

        let error = |problem: &str| entry.error(format!("tenant `{name}` {problem}"));
        let address = v4.or(v6).ok_or_else(|| error("has no address; add `address` or `address6`"))?;
        let (second_address, port) = (v4.and(v6), port.unwrap_or(DEFAULT_PORT));
        let family = Name::new(parent.as_deref().unwrap_or(name));
        let limits = TenantConfig { min_spacing, outward, family, interval, ..config.shaper.tenant() };
        let limits = quota.fit(config, limits).map_err(|problem| error(&problem))?;
        let (name, memory) = (name.into(), quota::cost(vm, &limits));
        let tenant = Self {
            name,
            address,
            second_address,
            port,
            forward,
            parent,
            user,
            group,
            limits,
            memory,
            origin,
        };
        if vm.is_none() && second_address.is_some() {
            return Err(error(
                r#"has two addresses, and the hosted shaper binds one; "::" takes both kinds"#,
            ));
        }
        if user_networking && forward.is_none() {
            return Err(error(r#"cannot be reached by user networking; add forward = "127.0.0.1:7443""#));
        }
        match others
            .iter()
            .find_map(|other| tenant.clash(other))
            .or_else(|| quota::check_room(config, &limits).err())
        {
            Some(problem) => Err(error(&problem)),
            None => Ok(tenant),
        }
    }

    fn clash(&self, other: &Self) -> Option<String> {
        let same_address = self.addresses().any(|a| other.addresses().any(|b| a.address() == b.address()));
        let shared = if self.name == other.name {
            return Some(match (other.origin, self.origin) {
                (Origin::File, Origin::Live) => {
                    "is in the shaper's file and is also added live; keep one".into()
                }
                _ => "is defined twice; rename one, or remove the other first".into(),
            });
        } else if same_address && self.port == other.port && self.port != 0 {
            "address and port"
        } else if self.forward.is_some() && self.forward == other.forward {
            "`forward`"
        } else {
            return None;
        };
        Some(format!("has the same {shared} as `{}`; give each its own", other.name))
    }
}

fn is_name(name: &str) -> bool {
    (1..=32).contains(&name.len())
        && !name.starts_with('-')
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
}

/// The VM needs the prefix to tell its neighbours from the rest. The hosted shaper leaves that to Linux.
fn read_address(entry: &Entry<'_>, vm: Option<&Vm>, v4: bool) -> Result<Cidr> {
    let (kind, example) = if v4 { ("IPv4", "192.0.2.7/24") } else { ("IPv6", "2001:db8::7/64") };
    let usable = |address: IpAddr| {
        address.is_ipv4() == v4 && !address.is_multicast() && !(vm.is_some() && address.is_unspecified())
    };
    let cidr =
        entry.text(&format!("a host's {kind} address and its prefix, such as {example:?}"), |text| {
            let bare = || Cidr::new(text.trim().parse().ok().filter(|_| vm.is_none())?, 0);
            text.trim().parse().ok().or_else(bare).filter(|cidr: &Cidr| usable(cidr.address()))
        })?;
    // QEMU keeps the addresses up to its name server's for itself.
    if let IpAddr::V4(address) = cidr.address()
        && vm.is_some_and(|vm| vm.network == Network::User)
        && !(matches!(address.octets(), [10, 0, 2, 4..=254]) && cidr.contains(USER_GATEWAY.into()))
    {
        return Err(entry.expected(r#"from "10.0.2.4/24" to "10.0.2.254/24" with user networking"#));
    }
    Ok(cidr)
}
