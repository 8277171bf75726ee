//! Against a directory that is laid out like sysfs. The suite `system` has real devices, and VFIO.

use std::os::unix::fs::symlink;

use tempfile::TempDir;

use super::*;

const ADDRESS: &str = "0000:01:00.0";

/// An enabled ivshmem device with a region and no driver.
fn machine() -> (TempDir, Function) {
    let devices = tempfile::tempdir().unwrap();
    let function = Function::new(devices.path(), ADDRESS.into());
    fs::create_dir(&function.dir).unwrap();
    let memory = [&MAGIC.to_le_bytes()[..], &[0; 4088]].concat();
    let files: [(_, &[u8]); 4] = [
        ("vendor", b"0x1af4\n"),
        ("device", b"0x1110\n"),
        ("config", &[0, 0, 0, 0, 3, 1]),
        ("resource2", &memory),
    ];
    for (name, contents) in files {
        fs::write(function.dir.join(name), contents).unwrap();
    }
    (devices, function)
}

#[track_caller]
fn assert_refused(function: &Function, kind: ErrorKind, text: &str) {
    let error = function.open().err().expect("it was opened");
    assert!(error.kind() == kind && error.to_string().contains(text), "{error:?}");
}

#[test]
fn addresses_are_told_from_paths() {
    for (text, full) in [("0000:01:00.0", ADDRESS), ("01:00.0", ADDRESS), ("10000:AB:1f.7", "10000:ab:1f.7")]
    {
        assert_eq!(full_address(text).as_deref(), Some(full));
    }
    for text in ["/dev/pacer0", "./01:00.0", "1:0.0", "01:00", "0000:00:01:00.0", "01:00.0/..", "+1:00.0", ""]
    {
        assert_eq!(full_address(text), None, "{text}");
    }
}

#[test]
fn a_region_serves_one_program_at_a_time() {
    let (_devices, function) = machine();
    let Ok(Opened::Bar(bar)) = function.open() else { panic!("it was not mapped") };
    bar[511].store(u64::MAX, Relaxed);
    assert_refused(&function, ErrorKind::ResourceBusy, "another program");
    drop(bar);
    assert!(matches!(function.open(), Ok(Opened::Bar(bar)) if bar[511].load(Relaxed) == u64::MAX));
}

#[test]
fn a_device_is_enabled_only_if_it_needs_to_be() {
    let (_devices, function) = machine();
    assert!(function.open().is_ok() && !function.dir.join("enable").exists());
    fs::write(function.dir.join("config"), [0; 6]).unwrap();
    assert!(function.open().is_ok());
    assert_eq!(fs::read(function.dir.join("enable")).unwrap(), b"1");
}

#[test]
fn the_wrong_device_is_refused_and_the_right_one_named() {
    let (devices, function) = machine();
    let other = Function::new(devices.path(), "0000:00:02.0".into());
    assert_refused(
        &other,
        ErrorKind::NotFound,
        "no such PCI device; this machine has ivshmem at 0000:01:00.0",
    );
    fs::create_dir(&other.dir).unwrap();
    fs::write(other.dir.join("vendor"), "0x1af4\n").unwrap();
    fs::write(other.dir.join("device"), "0x1000\n").unwrap();
    assert_refused(&other, ErrorKind::InvalidInput, "not an ivshmem device");

    fs::write(function.dir.join("resource2"), [0; 4096]).unwrap();
    assert_refused(&function, ErrorKind::InvalidData, "not a Pacer region");
    symlink("../../drivers/kvmfr", function.dir.join("driver")).unwrap();
    assert_refused(&function, ErrorKind::InvalidInput, "the driver kvmfr has it");
}

#[test]
fn a_device_of_the_kernel_driver_leads_to_its_node() {
    let (_devices, function) = machine();
    symlink("../../drivers/pacer", function.dir.join("driver")).unwrap();
    fs::create_dir_all(function.dir.join("misc/pacer3")).unwrap();
    assert!(matches!(function.open(), Ok(Opened::Node(node)) if node == Path::new("/dev/pacer3")));
}
