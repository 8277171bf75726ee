//! The `network` setting of `[vm]`.

use std::path::Path;

/// What `network` may be, for error messages.
pub(super) const FORMS: &str =
    r#""user", "tap:NAME" with up to 15 bytes of name, "vfio:0000:01:10.0", "vdpa:DEVICE" or "none""#;

const VDPA_BUS: &str = "/sys/bus/vdpa/devices/";
const VDPA_NODE: &str = "/dev/vhost-vdpa-";

/// The VM's way to the network. [`Self::backend`] tells more kinds apart than the variants do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Network {
    /// virtio-net on QEMU's own network stack, which needs no privilege.
    User,
    /// virtio-net on a device of the host: a tap by its name, or a vDPA device by its absolute path.
    Tap(String),
    /// The PCI function at this address, which is bound to `vfio-pci`.
    Vfio(String),
    /// Whatever `qemu_args` adds.
    None,
}

/// What carries the VM's frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backend<'a> {
    /// QEMU's own network stack.
    User,
    /// The tap of this name.
    Tap(&'a str),
    /// The PCI function at this address.
    Vfio(&'a str),
    /// A vDPA device: its directory in `/sys/bus/vdpa/devices`, or its node in `/dev`.
    Vdpa(&'a Path),
    /// Whatever `qemu_args` adds.
    None,
}

impl Network {
    /// What carries the VM's frames.
    pub fn backend(&self) -> Backend<'_> {
        match self {
            Self::User => Backend::User,
            Self::Tap(path) if path.starts_with(VDPA_BUS) || path.starts_with(VDPA_NODE) => {
                Backend::Vdpa(Path::new(path))
            }
            Self::Tap(name) => Backend::Tap(name),
            Self::Vfio(address) => Backend::Vfio(address),
            Self::None => Backend::None,
        }
    }

    pub(super) fn parse(text: &str) -> Option<Self> {
        let (kind, name) =
            text.split_once(':').map_or((text, None), |(kind, name)| (kind, Some(name.trim())));
        match (kind.trim().to_lowercase().as_str(), name) {
            ("user", None) => Some(Self::User),
            ("none", None) => Some(Self::None),
            ("tap", Some(name)) if is_interface_name(name) => Some(Self::Tap(name.into())),
            ("vdpa", Some(device)) => vdpa_path(device).map(Self::Tap),
            ("vfio", Some(address)) => {
                let shape = address.replace(|c: char| c.is_ascii_hexdigit(), "0");
                let domain = match shape.as_str() {
                    "0000:00:00.0" => "",
                    "00:00.0" => "0000:",
                    _ => return None,
                };
                Some(Self::Vfio(format!("{domain}{}", address.to_lowercase())))
            }
            _ => None,
        }
    }
}

/// By Linux's rules. The path of a vDPA device never is one.
fn is_interface_name(name: &str) -> bool {
    (1..16).contains(&name.len()) && !name.contains(|c: char| c == '/' || c.is_ascii_whitespace())
}

/// Reads the name that `vdpa dev add` gave a device, or the path of its node.
fn vdpa_path(device: &str) -> Option<String> {
    match device.strip_prefix(VDPA_NODE) {
        Some(number) => number.parse::<u32>().ok().map(|number| format!("{VDPA_NODE}{number}")),
        None => {
            let is_name =
                !matches!(device, "" | "." | "..") && !device.contains(|c: char| c == '/' || c.is_control());
            is_name.then(|| format!("{VDPA_BUS}{device}"))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_vdpa_device_is_a_name_or_a_node_and_never_a_tap() {
        for (text, expected) in [
            ("vdpa:vdpa0", Some(Backend::Vdpa("/sys/bus/vdpa/devices/vdpa0".as_ref()))),
            ("vDPA: /dev/vhost-vdpa-12", Some(Backend::Vdpa("/dev/vhost-vdpa-12".as_ref()))),
            ("tap:vdpa0", Some(Backend::Tap("vdpa0"))),
            ("tap:/dev/vhost-vdpa-0", None),
            ("vdpa:/dev/vhost-vdpa-0/../sda", None),
            ("vdpa:/dev/sda", None),
            ("tap:a b", None),
            ("tap:a/b", None),
            ("vdpa:..", None),
            ("vdpa:", None),
            ("vdpa", None),
        ] {
            assert_eq!(Network::parse(text).as_ref().map(Network::backend), expected, "{text}");
        }
    }
}
