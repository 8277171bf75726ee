//! The shaping VM as a libvirt domain: the machine that [`qemu`](crate::vm::qemu) describes on a command line.

use std::path::Path;

use anyhow::{Result, ensure};
use rustix::process::{getegid, geteuid};
use serde_json::json;

use super::cachetune::CacheTune;
use super::xml::{Element, utf8};
use super::{CONSOLE, CONTROL, LOADER, QEMU_NAMESPACE, SHAPER, interface, pass, region_socket, uuid};
use crate::config::{Accel, Libvirt, Vm};
use crate::vm::mac::Mac;
use crate::vm::qemu::{self, FIRST_REGION_SLOT, FUNCTIONS};

/// The most bytes in a socket's address.
const MAX_SOCKET_PATH: usize = 107;

/// All that one start of the domain depends on.
pub(super) struct Domain<'a> {
    pub vm: &'a Vm,
    pub libvirt: &'a Libvirt,
    pub cachetune: Option<CacheTune>,
    pub accel: Accel,
    pub megahertz: u64,
    pub regions: usize,
    pub run_dir: &'a Path,
}

impl Domain<'_> {
    pub(super) fn xml(&self) -> Result<String> {
        let Self { vm, libvirt, accel, megahertz, .. } = *self;
        let mac = Mac::of_vm(self.run_dir, &vm.network);
        let kind = if accel == Accel::Kvm { "kvm" } else { "qemu" };
        let mut domain = Element::new("domain", &[("type", &kind), QEMU_NAMESPACE]);
        domain.add("name", &[]).text(&libvirt.name);
        domain.add("uuid", &[]).text(uuid(libvirt));
        domain.add("title", &[]).text("Pacer's shaping VM");
        domain.add("memory", &[("unit", &"MiB")]).text(vm.memory >> 20);
        // Neither merging nor swapping may reveal when memory is accessed.
        let backing = domain.add("memoryBacking", &[]);
        backing.add("nosharepages", &[]);
        if accel == Accel::Kvm {
            backing.add("locked", &[]);
        }
        self.processors(&mut domain);

        let os = domain.add("os", &[]);
        os.add("type", &[("arch", &"x86_64"), ("machine", &"q35")]).text("hvm");
        os.add("kernel", &[]).text(utf8(&self.run_dir.join(LOADER))?);
        os.add("initrd", &[]).text(utf8(&self.run_dir.join(SHAPER))?);
        os.add("cmdline", &[]).text(qemu::kernel_arguments(megahertz, mac));
        let features = domain.add("features", &[]);
        features.add("acpi", &[]);
        features.add("apic", &[]);
        // A VM that boots again has no tenants, so it is for the supervisor to start the next.
        for event in ["on_poweroff", "on_reboot", "on_crash"] {
            domain.add(event, &[]).text("destroy");
        }
        self.devices(domain.add("devices", &[]), mac)?;

        // Only the supervisor's user can open the regions and the sockets.
        let label = domain.add("seclabel", &[("type", &"static"), ("model", &"dac"), ("relabel", &"yes")]);
        label.add("label", &[]).text(format!("+{}:+{}", geteuid().as_raw(), getegid().as_raw()));
        self.command_line(domain.add("qemu:commandline", &[]));
        domain.render()
    }

    fn processors(&self, domain: &mut Element) {
        domain.add("vcpu", &[("placement", &"static")]).text(self.vm.cpus);
        if let cores @ [first, ..] = &self.libvirt.cores[..] {
            let tune = domain.add("cputune", &[]);
            for (vcpu, core) in cores.iter().enumerate() {
                tune.add("vcpupin", &[("vcpu", &vcpu), ("cpuset", core)]);
            }
            // The other vCPUs transmit, so QEMU's own threads keep off their cores.
            if cores.len() > 1 {
                tune.add("emulatorpin", &[("cpuset", first)]);
            }
            if let Some(cachetune) = &self.cachetune {
                cachetune.add_to(tune);
            }
        }
        match self.accel {
            Accel::Kvm => domain
                .add("cpu", &[("mode", &"host-passthrough"), ("migratable", &"off")])
                .add("feature", &[("policy", &"require"), ("name", &"invtsc")]),
            Accel::Tcg => domain.add("cpu", &[("mode", &"maximum")]),
        };
    }

    fn devices(&self, devices: &mut Element, mac: Mac) -> Result<()> {
        if self.vm.qemu.is_absolute() {
            devices.add("emulator", &[]).text(utf8(&self.vm.qemu)?);
        }
        devices.add("controller", &[("type", &"usb"), ("model", &"none")]);
        devices.add("memballoon", &[("model", &"none")]);
        for (port, socket) in [CONSOLE, CONTROL].into_iter().enumerate() {
            let serial = devices.add("serial", &[("type", &"unix")]);
            serial.add("source", &[("mode", &"connect"), ("path", &self.socket(socket)?)]);
            serial.add("target", &[("type", &"isa-serial"), ("port", &port)]);
        }
        for number in 0..self.regions {
            let region = devices.add("shmem", &[("name", &format!("region{number}"))]);
            region.add("model", &[("type", &"ivshmem-doorbell")]);
            region.add("server", &[("path", &self.socket(&region_socket(number))?)]);
            let (slot, function) = (FIRST_REGION_SLOT + number / FUNCTIONS, number % FUNCTIONS);
            region.add(
                "address",
                &[
                    ("type", &"pci"),
                    ("bus", &0),
                    ("slot", &slot),
                    ("function", &function),
                    ("multifunction", &"on"),
                ],
            );
        }
        interface::add_device(devices, self.vm, mac)
    }

    /// What libvirt has no element for.
    fn command_line(&self, line: &mut Element) {
        pass(line, "-device", json!({ "driver": "isa-debug-exit", "iobase": 0xf4, "iosize": 4 }));
        interface::add_arguments(line, self.vm);
        // QEMU obeys the last of them.
        if let Some(cpu) = &self.vm.cpu {
            pass(line, "-cpu", cpu);
        }
        for argument in &self.vm.qemu_args {
            line.add("qemu:arg", &[("value", argument)]);
        }
    }

    fn socket(&self, name: &str) -> Result<String> {
        let path = utf8(&self.run_dir.join(name))?.to_owned();
        ensure!(
            path.len() <= MAX_SOCKET_PATH,
            "{path} is longer than the {MAX_SOCKET_PATH} bytes of a socket's address; shorten `run_dir`"
        );
        Ok(path)
    }
}
