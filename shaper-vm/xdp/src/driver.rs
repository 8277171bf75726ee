//! What drivers ask of an XDP program. Attaching by a link returns only a number, so the reasons are repeated here.

use std::io;

use crate::Error;

/// An interface's driver, and how it is set up.
pub(crate) struct Driver {
    pub(crate) name: String,
    pub(crate) mtu: usize,
    /// The receive queues in use, and the most that there can be.
    pub(crate) queues: u32,
    pub(crate) max_queues: u32,
    /// The queues that can send too.
    pub(crate) senders: u32,
}

impl Driver {
    /// Whether it hands its program down to other interfaces, whose frames cannot reach a socket on this one. Generic XDP
    /// sees them all, after they have come up. Azure's NICs, MANA and mlx5, are beneath `hv_netvsc`.
    pub(crate) fn is_stacked(&self) -> bool {
        matches!(&*self.name, "hv_netvsc" | "bonding")
    }

    /// Why it has refused a program on `interface`, with the commands that would change its mind.
    pub(crate) fn explain(&self, interface: &str, error: &io::Error) -> Error {
        let (driver, half) = (&*self.name, self.max_queues / 2);
        // Each frame must fit one buffer: a page less some overheads, or gVNIC's 2 KiB.
        let max_mtu = match driver {
            "ena" => 3498,
            "gve" => 2032,
            "mana" => 3506,
            _ => usize::MAX,
        };
        let mut commands = Vec::new();
        if self.mtu > max_mtu {
            commands.push(format!("`ip link set {interface} mtu {max_mtu}`"));
        }
        // These two keep half of their queues for the program.
        match driver {
            "ena" if self.queues > half && half > 0 => {
                commands.push(format!("`ethtool -L {interface} combined {half}`"))
            }
            "gve" if self.queues > half && half > 0 => {
                commands.push(format!("`ethtool -L {interface} rx {half} tx {half}`"))
            }
            _ => {}
        }
        let fix = match driver {
            _ if !commands.is_empty() => format!("run {}", commands.join(" and ")),
            "ena" | "gve" if half == 0 => "it needs two queues, so use a larger instance".into(),
            "gve" => format!("run `ethtool -K {interface} rx-gro-hw off`, and turn off tcp-data-split"),
            "mlx5_core" => format!("run `ethtool -K {interface} lro off rx-gro-hw off`, or lower the MTU"),
            "virtio_net" => "have the hypervisor offer ctrl_guest_offloads, or no guest offloads".into(),
            "veth" => {
                "give it as many receive queues as its peer has transmit queues, or else turn the peer's \
                       tx-udp-segmentation off: large uploads stall otherwise"
                    .into()
            }
            _ => "unless `dmesg` names a setting, the driver has no XDP".into(),
        };
        Error::new(format!("the driver of {interface}, {driver}, refuses an XDP program: {error}"), fix)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_clouds_defaults_get_the_commands_that_mend_them() {
        for (name, mtu, queues, max_queues, fix) in [
            ("ena", 9001, 8, 8, "run `ip link set eth1 mtu 3498` and `ethtool -L eth1 combined 4`"),
            ("ena", 9001, 4, 8, "run `ip link set eth1 mtu 3498`"),
            ("ena", 1500, 1, 1, "it needs two queues, so use a larger instance"),
            ("gve", 1460, 16, 16, "run `ethtool -L eth1 rx 8 tx 8`"),
            ("gve", 8896, 2, 4, "run `ip link set eth1 mtu 2032`"),
            ("mana", 9000, 16, 16, "run `ip link set eth1 mtu 3506`"),
        ] {
            let driver = Driver { name: name.into(), mtu, queues, max_queues, senders: queues };
            assert_eq!(driver.explain("eth1", &io::ErrorKind::InvalidInput.into()).fix, fix);
        }
    }
}
