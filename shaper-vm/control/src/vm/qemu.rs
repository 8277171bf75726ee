//! QEMU's command line.

use std::ffi::{OsStr, OsString};
use std::os::fd::RawFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use super::mac::Mac;
use crate::config::{Accel, Backend, Vm};

pub(super) const LOADER: &str = "pacer-loader";
pub(super) const SHAPER: &str = "pacer-shaper";

/// Regions fill the functions of the PCI slots from this one on, so the VM finds them in the order given here.
/// The slots below are for the NIC and for `qemu_args`.
pub(super) const FIRST_REGION_SLOT: usize = 8;
pub(super) const FUNCTIONS: usize = 8;

/// The most that QEMU allows. A vDPA device keeps QEMU's default of 256, since many take no more.
pub(super) const RX_QUEUE_SIZE: u16 = 1024;

/// All that one start of the VM depends on.
pub(super) struct Launch<'a> {
    pub vm: &'a Vm,
    pub accel: Accel,
    pub megahertz: u64,
    pub regions: &'a [PathBuf],
    pub mac: Mac,
    /// The node of vhost-net or of the vDPA device, if the NIC has one.
    pub vhost: Option<&'a Path>,
    /// Connected sockets that QEMU inherits.
    pub control: RawFd,
    pub monitor: RawFd,
}

impl Launch<'_> {
    pub(super) fn arguments(&self) -> Vec<OsString> {
        let Self { vm, accel, megahertz, regions, mac, vhost, control, monitor } = *self;
        let (accel, best_cpu) = match accel {
            Accel::Kvm => ("kvm", "host,+invtsc"),
            Accel::Tcg => ("tcg", "max"),
        };
        let mut all: Vec<OsString> = ["-nodefaults", "-no-user-config", "-no-reboot"].map(Into::into).into();
        let mut add = |option: &str, value: &dyn AsRef<OsStr>| all.extend([option.into(), value.into()]);
        add("-name", &"pacer-shaper,debug-threads=on");
        add("-machine", &"q35");
        add("-accel", &accel);
        add("-cpu", &vm.cpu.as_deref().unwrap_or(best_cpu));
        add("-smp", &vm.cpus.to_string());
        add("-m", &format!("{}M", vm.memory >> 20));
        add("-display", &"none");
        // These two are paths and not lists of options, so a comma in them is plain text.
        add("-kernel", &vm.image.join(LOADER));
        add("-initrd", &vm.image.join(SHAPER));
        add("-append", &kernel_arguments(megahertz, mac));
        add("-device", &"isa-debug-exit,iobase=0xf4,iosize=0x04");

        add("-serial", &"stdio");
        add("-chardev", &format!("socket,id=control,fd={control}"));
        add("-serial", &"chardev:control");
        add("-chardev", &format!("socket,id=monitor,fd={monitor}"));
        add("-mon", &"chardev=monitor,mode=control");

        let (queues, multiqueue) = match vm.transmitters() {
            1 => (String::new(), ""),
            count => (format!(",queues={count}"), ",mq=on"),
        };
        let virtio = format!("virtio-net-pci,netdev=net,disable-legacy=on,romfile={multiqueue}");
        match vm.network.backend() {
            Backend::User => {
                add("-netdev", &"user,id=net");
                add("-device", &format!("{virtio},rx_queue_size={RX_QUEUE_SIZE}"));
            }
            Backend::Tap(name) => {
                let vhost = if vhost.is_some() { "on" } else { "off" };
                let options = format!("tap,id=net,script=no,downscript=no,vhost={vhost}{queues},ifname=");
                add("-netdev", &ending_in(&options, name));
                add("-device", &format!("{virtio},rx_queue_size={RX_QUEUE_SIZE},mac={mac}"));
            }
            Backend::Vdpa(device) => {
                // QEMU asks the device how many queues it has.
                add("-netdev", &ending_in("vhost-vdpa,id=net,vhostdev=", vhost.unwrap_or(device)));
                // With a page for each doorbell, QEMU can map the card's own into the VM.
                add("-device", &format!("{virtio},page-per-vq=on,mac={mac}"));
            }
            Backend::Vfio(address) => add("-device", &ending_in("vfio-pci,rombar=0,host=", address)),
            Backend::None => {}
        }

        for (number, path) in regions.iter().enumerate() {
            let size = vm.region_size;
            let backend = format!("memory-backend-file,id=region{number},size={size},share=on,mem-path=");
            add("-object", &ending_in(&backend, path));
            let address = format!("{:x}.{}", FIRST_REGION_SLOT + number / FUNCTIONS, number % FUNCTIONS);
            add("-device", &format!("ivshmem-plain,memdev=region{number},addr={address},multifunction=on"));
        }
        all.extend(vm.qemu_args.iter().map(Into::into));
        all
    }
}

/// The unikernel's command line. It takes `mac` if its NIC has no address, and makes its tenants' sites from the host's id.
pub(super) fn kernel_arguments(megahertz: u64, mac: Mac) -> String {
    let host = pacer_hosted::host_id().map(|host| format!(" env=PACER_HOST={host:x}")).unwrap_or_default();
    format!("-freq {megahertz} env=PACER_MAC={mac}{host}")
}

/// Completes a list of options with a value, in which QEMU reads two commas as one and all else as it is.
fn ending_in(options: &str, value: impl AsRef<OsStr>) -> OsString {
    let pieces: Vec<_> = value.as_ref().as_bytes().split(|&byte| byte == b',').collect();
    OsString::from_vec([options.as_bytes(), &pieces.join(&b",,"[..])].concat())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Config;

    fn arguments(settings: &str, accel: Accel, regions: &[PathBuf]) -> Vec<String> {
        let text = format!("[vm]\nimage = 'a,b c'\n{settings}");
        let vm = &Config::parse(&text, "/etc/shaper.toml".as_ref()).unwrap().vm.unwrap();
        let (mac, vhost) = (Mac([2, 0, 0, 0, 0, 0xab]), None);
        let launch = Launch { vm, accel, megahertz: 2900, regions, mac, vhost, control: 5, monitor: 6 };
        launch.arguments().into_iter().map(|argument| argument.into_string().unwrap()).collect()
    }

    fn values<'a>(arguments: &'a [String], option: &str) -> Vec<&'a str> {
        arguments.windows(2).filter(|pair| pair[0] == option).map(|pair| pair[1].as_str()).collect()
    }

    #[test]
    fn commas_stay_text() {
        let all = arguments("network = 'tap:t,script=x'", Accel::Tcg, &["/r,share=off".into()]);
        assert_eq!(values(&all, "-kernel"), ["/etc/a,b c/pacer-loader"]);
        assert!(values(&all, "-netdev")[0].ends_with(",ifname=t,,script=x"));
        assert!(values(&all, "-object")[0].ends_with(",mem-path=/r,,share=off"));
    }

    #[test]
    fn only_several_transmitters_ask_for_several_queues() {
        for (cpus, is_multiqueue) in [(1, false), (2, false), (4, true)] {
            let all = arguments(&format!("network = 'tap:t'\ncpus = {cpus}"), Accel::Kvm, &[]);
            let queues = values(&all, "-netdev")[0].split(',').find(|option| option.starts_with("queues="));
            assert_eq!(queues, is_multiqueue.then_some("queues=3"));
            assert_eq!(values(&all, "-device")[1].contains(",mq=on,"), is_multiqueue);
        }
    }

    #[test]
    fn a_virtual_function_is_the_only_nic() {
        let all = arguments("network = 'vfio:01:1A.0'\nqemu_args = ['-L', 'x']", Accel::Kvm, &[]);
        assert_eq!(values(&all, "-device")[1..], ["vfio-pci,rombar=0,host=0000:01:1a.0"]);
        assert!(values(&all, "-netdev").is_empty());
        assert_eq!(values(&all, "-accel"), ["kvm"]);
        let host = pacer_hosted::host_id().unwrap();
        let line = format!("-freq 2900 env=PACER_MAC=02:00:00:00:00:ab env=PACER_HOST={host:x}");
        assert_eq!(values(&all, "-append"), [line.as_str()]);
        assert_eq!(all[all.len() - 2..], ["-L", "x"]);
    }

    #[test]
    fn the_most_regions_keep_their_order_on_one_bus() {
        let all = arguments("", Accel::Tcg, &vec![PathBuf::new(); pacer_admin::MAX_REGIONS]);
        let place = |device: &str| {
            let (slot, function) = device.split_once("addr=")?.1.split_once(',')?.0.split_once('.')?;
            u8::from_str_radix(slot, 16).ok().zip(function.parse::<u8>().ok())
        };
        let places: Vec<_> = values(&all, "-device").into_iter().filter_map(place).collect();
        assert_eq!(places.len(), pacer_admin::MAX_REGIONS);
        assert!(places.is_sorted_by(|a, b| a < b));
        assert!(places.iter().all(|&(slot, function)| slot < 0x1f && function < 8));
    }
}
