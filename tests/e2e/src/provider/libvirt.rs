//! What `pacer shaper libvirt` prints, checked by libvirt's schema and an XML parser.

use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};
use pacer_build::tools::{UNSHARE, VIRT_XML_VALIDATE, XMLLINT};
use pacer_rig::pacer::Pacer;
use pacer_rig::process::CommandExt;
use pacer_rig::scratch::Scratch;
use serde_json::{Value, json};

/// A path with characters that are special in XML, in JSON and to QEMU.
const HOSTILE: &str = r#"/'"/><a>&amp;]]>,share=off\ é"#;
/// The oddest names that a tenant can have.
const TENANTS: [&str; 3] = ["vm", "_--_", "00000000000000000000000000000000"];

fn print(pacer: &Pacer, config: &Path, tenants: &[&str]) -> Result<String> {
    let mut command = pacer.command();
    command.args(["shaper", "libvirt", "--config"]).arg(config);
    command.args(tenants.iter().map(|tenant| format!("--tenant={tenant}"))).read()
}

fn config(dir: &str, network: &str, tenants: &[&str]) -> String {
    let dir = json!(dir);
    let mut text =
        format!("run_dir = {dir}\n[vm]\nimage = {dir}\nnetwork = '{network}'\n[vm.libvirt]\ncores = '2,3'\n");
    for (tenant, host) in tenants.iter().zip(15..) {
        text += &format!("[tenant.{}]\naddress = '10.0.2.{host}/24'\n", json!(tenant));
        if network == "user" {
            text += &format!("forward = '127.0.0.{host}:7443'\n");
        }
    }
    text
}

fn validate(file: &Path) -> Result<()> {
    VIRT_XML_VALIDATE.command().arg(file).arg("domain").read().map(drop)
}

fn value(file: &Path, xpath: &str) -> Result<String> {
    let text = XMLLINT.command().args(["--xpath", &format!("string({xpath})")]).arg(file).read()?;
    Ok(text.trim_end_matches('\n').into())
}

/// Fails unless QEMU would read back each tenant's region, in this order.
fn check_regions(file: &Path, tenants: &[&str]) -> Result<()> {
    for (tenant, place) in tenants.iter().zip(1..) {
        let object =
            value(file, &format!("(//*[@value='-object'])[{place}]/following-sibling::*[1]/@value"))?;
        let object: Value = serde_json::from_str(&object)?;
        ensure!(
            object["mem-path"] == format!("{HOSTILE}/{tenant}.region"),
            "{tenant} has the region {object}"
        );
    }
    Ok(())
}

pub(super) fn valid(pacer: &Pacer, scratch: &Scratch) -> Result<()> {
    for network in ["vfio:0000:01:1a.7", "tap:pacer0", "vdpa:/dev/vhost-vdpa-3", "user", "none"] {
        let config = scratch.write("shaper.toml", config(HOSTILE, network, &TENANTS))?;
        let xml = print(pacer, &config, &[])?;
        let file = scratch.write("domain.xml", &xml)?;
        validate(&file)?;
        ensure!(value(&file, "count(//shmem)")? == "5", "three tenants and two spares need five regions");
        ensure!(
            value(&file, "//shmem[5]/server/@path")? == format!("{HOSTILE}/vm.4"),
            "a socket's path changed"
        );
        ensure!(value(&file, "//kernel")? == format!("{HOSTILE}/vm.loader"), "the image's path changed");
        ensure!(value(&file, "//vcpupin[@vcpu=1]/@cpuset")? == "3", "the transmitter is not pinned");
        let slot = value(&file, "//hostdev/source/address/@slot")?;
        ensure!(slot == if network.starts_with("vfio") { "0x1a" } else { "" }, "the VF's slot is {slot:?}");
        let (mac, node) = (value(&file, "//mac/@address")?, value(&file, "//interface/source/@dev")?);
        ensure!(
            value(&file, "//cmdline")?.contains(&format!("PACER_MAC={mac}"))
                && !mac.starts_with("52:54:00:12"),
            "the MAC is {mac}"
        );
        ensure!(node == network.strip_prefix("vdpa:").unwrap_or_default(), "the vDPA device is {node:?}");
        let misspelt = scratch.write("misspelt.xml", xml.replace("vcpupin", "vcpupun"))?;
        ensure!(validate(&misspelt).is_err(), "virt-xml-validate accepts a misspelt domain");
    }

    for network in ["tap:pacer0", "vdpa:/dev/vhost-vdpa-3"] {
        let text = config("/run", network, &[]).replace("[vm]", "[vm]\ncpus = 3").replace("2,3", "2,3,5");
        let file = scratch.write("domain.xml", print(pacer, &scratch.write("shaper.toml", text)?, &[])?)?;
        validate(&file)?;
        ensure!(value(&file, "//vcpupin[@vcpu=2]/@cpuset")? == "5", "the second transmitter is not pinned");
        ensure!(value(&file, "//interface/driver/@queues")? == "2", "two transmitters need two queues");
    }

    // The last tenant is a live one, as `pacer tenant add` leaves it.
    let state = scratch.path("state");
    fs::create_dir(&state)?;
    let live = format!("version = 1\n[tenant.{}]\naddress = '10.0.2.99/24'", TENANTS[2]);
    fs::write(state.join("tenants.toml"), live)?;
    let text = format!("state_dir = {}\n{}", json!(state), config(HOSTILE, "none", &TENANTS[..2]));
    let file = scratch.write("shaper.toml", text)?;
    let devices = print(pacer, &file, &TENANTS[1..])?;
    let guest = "<name>guest</name><memory>524288</memory><os><type machine='q35'>hvm</type></os>";
    let guest = scratch.write("guest.xml", format!("<domain type='kvm'>{guest}{devices}</domain>"))?;
    validate(&guest)?;
    check_regions(&guest, &TENANTS[1..])?;

    let long = format!("/{}", "d".repeat(100));
    for (text, asked, complaint) in [
        (config("/run", "none", &["a'/><b"]), None, "a tenant's name is"),
        (config("/run", "none", &TENANTS), Some("../vm"), "there is no tenant"),
        (config("/run\n", "none", &TENANTS), None, "control character"),
        (config("/run", "tap:a<b", &TENANTS), None, "a tap's name"),
        (config(&long, "none", &TENANTS), None, "shorten `run_dir`"),
        (config("/run", "none", &[]) + "name = 'a; destroy b'", None, "letters, digits"),
        (config("/run", "none", &[]).replace("2,3", "2,2"), None, "a different processor"),
        (String::new(), None, "add [vm]"),
    ] {
        fs::write(&file, text)?;
        let outcome = print(pacer, &file, asked.as_slice()).map_err(|error| error.to_string());
        ensure!(
            outcome.as_ref().is_err_and(|error| error.contains(complaint)),
            "no {complaint:?} in {outcome:?}"
        );
    }
    Ok(())
}

/// The host is made up: in a mount namespace, two directories stand in for resctrl and the processors.
pub(super) fn cachetune(pacer: &Pacer, scratch: &Scratch) -> Result<()> {
    let topology = scratch.path("cpu");
    for (cpu, cache) in [(2, 0), (3, 8), (4, 8), (5, 9)] {
        let dir = topology.join(format!("cpu{cpu}/cache/index0"));
        fs::create_dir_all(&dir)?;
        fs::write(dir.join("level"), "3\n")?;
        fs::write(dir.join("id"), format!("{cache}\n"))?;
    }
    let domain = |info: &str, cores: &str| {
        let sys_fs = scratch.path("fs");
        fs::create_dir_all(sys_fs.join(info))?;
        let cpus = format!("[vm]\ncpus = {}", cores.split(',').count());
        let text =
            config("/run", "none", &[]).replace("[vm]", &cpus).replace("2,3", cores) + "cache = '5120 KiB'";
        let script = r#"mount --bind "$1" /sys/fs && mount --bind "$2" /sys/devices/system/cpu &&
            exec "$3" shaper libvirt --config "$4""#;
        let mut command = UNSHARE.command();
        command.args(["--mount", "sh", "-c", script, "sh"]).args([&sys_fs, &topology]);
        command.arg(pacer.path()).arg(scratch.write("shaper.toml", text)?).read()
    };
    for (info, cores, vcpus, caches) in [
        ("resctrl/info/L3", "2", "0", &[(0, "both")][..]),
        ("resctrl/info/L3", "2,3,4,5", "1,2,3", &[(8, "both"), (9, "both")]),
        ("resctrl/info/L3CODE", "2,3", "1", &[(8, "code"), (8, "data")]),
    ] {
        let file = scratch.write("domain.xml", domain(info, cores)?)?;
        validate(&file)?;
        ensure!(value(&file, "//cputune/cachetune/@vcpus")? == vcpus, "the share is not for vCPUs {vcpus}");
        ensure!(
            value(&file, "count(//cachetune/cache)")? == caches.len().to_string(),
            "it is not just {caches:?}"
        );
        for (id, kind) in caches {
            let size =
                value(&file, &format!("//cache[@id={id}][@level=3][@type='{kind}'][@unit='KiB']/@size"))?;
            ensure!(size == "5120", "the share of cache {id} for {kind} is {size:?} KiB");
        }
    }
    for (info, cores, complaint) in [
        ("ext4", "2,3", "cannot divide its last-level cache"),
        ("resctrl", "2,3", "mount -t resctrl"),
        ("resctrl/info/L3", "2,6", "no L3 cache for processor 6"),
    ] {
        let outcome = domain(info, cores).map_err(|error| error.to_string());
        ensure!(
            outcome.as_ref().is_err_and(|error| error.contains(complaint)),
            "no {complaint:?} in {outcome:?}"
        );
    }
    Ok(())
}
