//! `shaper.toml`.

use pacer_abi::MILLIS;
use pacer_control::config::{Config, Directories};

fn parse(text: &str) -> Result<Config, String> {
    Config::parse(text, "/etc/shaper.toml".as_ref()).map_err(|error| error.to_string())
}

#[test]
fn emulation_changes_only_the_defaults() {
    let config = parse("[shaper]\nepoch = '2ms'\n[vm]\nimage = 'i'\nRegion-Size = '4 MiB'").unwrap();
    let (real, emulated) = (config.shaper.settings.engine, config.emulated.settings.engine);
    assert_eq!((real.epoch, real.guest_delay), (2 * MILLIS, 5 * MILLIS));
    assert_eq!((emulated.epoch, emulated.guest_delay), (2 * MILLIS, 50 * MILLIS));
    assert_eq!(config.run_dir.to_str(), Some("/etc/run"));
    assert_eq!(config.vm.unwrap().region_size, 4 << 20);
}

#[test]
fn an_error_names_its_line_and_its_fix() {
    for (text, line, fix) in [
        ("[vm]", 1, "cargo xtask image"),
        ("[vm]\nimge = 'i'", 2, "did you mean `image`"),
        ("[vm]\nregion_size = '3M'", 2, "a power of two"),
        ("[vm]\nnetwork = 'vfio:1'", 2, "vfio:0000:01:10.0"),
        ("[vm]\ncpus = 3", 2, "set `cpus` to 2, or another `network`"),
        ("[vm]\nnetwork = 'none'\ncpus = 18", 3, "from 1 to 17"),
        ("[vm]\nnetwork = 'none'\ncpus = 4\nmemory = '48M'", 4, "from \"64M\""),
        ("[vm]\nnetwork = 'none'\ncpus = 3\n[vm.libvirt]\ncores = '2,3,2'", 5, "such as \"2,3,4\""),
        ("[vm]\n[vm.libvirt]\ncache = '4M'", 3, "set `cores` too"),
        ("[vm]\n[vm.libvirt]\ncache = '4096'\ncores = '2,3'", 3, "such as \"4M\""),
        ("[vm]\n[vm.libvirt]\ncache = '0K'\ncores = '2,3'", 3, "from \"1K\""),
        ("[vm]\nimage = 'i'\n[shaper]\nspin = true", 4, "hosted shaper only"),
        ("[vm]\nimage = 'i'\n[tenant.a]\naddress = '10.0.2.15'", 4, "its prefix"),
        ("[vm]\nimage = 'i'\n[tenant.a]\naddress = '10.0.2.15/24'", 3, "add forward"),
        ("[tenant.a]\nmemory = 16", 2, "a size from"),
        ("[tenant.a]\nmax_rate = 0", 2, "a whole number from 1"),
        ("[tenant.a]\ninterval = '900us'", 2, "from 1 ms to 1 s"),
        ("[tenant.a]\nparent = 'a'", 2, "an earlier tenant"),
        ("[tenant.a]\nuser = ''", 2, "a Unix name"),
        ("[tenant.'../a']", 1, "rename"),
        ("[tenant.a]\naddress6 = '::1'\n[tenant.b]\naddress6 = '::1'", 3, "same address and port as `a`"),
    ] {
        let error = parse(text).unwrap_err();
        assert!(error.starts_with(&format!("/etc/shaper.toml:{line}: ")) && error.contains(fix), "{error}");
    }
}

#[test]
fn a_tenant_never_costs_more_than_its_memory_and_keeps_the_quotas_that_it_sets() {
    for (head, least) in [("", 5), ("[vm]\nimage = 'i'\nnetwork = 'none'\nmemory = '2G'\n", 20)] {
        for megabytes in [least, 32, 100, 1000] {
            let quotas = format!("memory = '{megabytes}M'\ntunnels = 20\nclasses = 9\nmax_rate = 7");
            let config = parse(&format!("{head}[tenant.a]\naddress = '192.0.2.7/24'\n{quotas}")).unwrap();
            let (limits, memory) = (config.tenants[0].limits, config.tenants[0].memory);
            assert_eq!((limits.geometry.tunnels, limits.max_classes, limits.max_rate), (20, 9, Some(7)));
            let region = 8 * limits.geometry.words().unwrap();
            assert!(region + limits.heap() <= memory && memory <= megabytes << 20, "{limits:?}");
            assert!(config.vm.is_none_or(|vm| region <= vm.region_size));
        }
    }
}

#[test]
fn a_tenant_that_cannot_fit_is_refused_with_the_size_that_would_do() {
    let number_after = |error: &str, words: &str| -> usize {
        error.split_once(words).and_then(|(_, rest)| rest.split_once('M')?.0.parse().ok()).expect(error)
    };
    let hosted =
        |memory| parse(&format!("[tenant.a]\naddress6 = '::1'\ntunnels = 5000\nmemory = '{memory}M'"));
    let needed = number_after(&hosted(8).unwrap_err(), "`memory` of at least ");
    assert!(hosted(needed).is_ok() && hosted(needed - 1).is_err());

    let vm = |memory, count: u16| {
        let tenants = (1..=count).map(|n| format!("[tenant.t{n}]\naddress = '192.0.2.7/24'\nport = {n}\n"));
        parse(&format!(
            "[vm]\nimage = 'i'\nnetwork = 'none'\nmemory = '{memory}M'\n{}",
            String::from_iter(tenants)
        ))
    };
    assert!(vm(64, 3).is_ok() && vm(1024, 50).is_ok());
    let needed = number_after(&vm(32, 2).unwrap_err(), "restart with memory = \"");
    assert!(vm(needed, 2).is_ok() && vm(needed - 1, 2).is_err());
}

#[test]
fn the_default_vm_holds_three_tenants_with_any_number_of_transmitters() {
    for cpus in 1..=17 {
        let vm = |count: u16| {
            let tenants =
                (1..=count).map(|n| format!("[tenant.t{n}]\naddress = '192.0.2.7/24'\nport = {n}\n"));
            parse(&format!(
                "[vm]\nimage = 'i'\nnetwork = 'none'\ncpus = {cpus}\n{}",
                String::from_iter(tenants)
            ))
        };
        assert!(vm(3).is_ok() && vm(6).is_err(), "{cpus} vCPUs");
    }
}

#[test]
fn the_directories_are_found_in_a_file_that_is_not_valid() {
    let home = tempfile::tempdir().unwrap();
    let path = home.path().join("shaper.toml");
    std::fs::write(&path, "\u{feff}oops\r\nRun-Dir = '/r' # here\r\nx = 1\r\n[tenant.a\r\nstate_dir = '/no'")
        .unwrap();
    let expected = Directories { run_dir: "/r".into(), state_dir: home.path().join("state") };
    assert_eq!(Directories::load(&path).unwrap(), expected);
}

#[test]
fn the_sockets_directory_cannot_be_the_run_directory() {
    assert!(parse("socket_dir = 'run/tenants'").is_ok());
    assert!(
        parse("socket_dir = 'run/'").unwrap_err().to_string().contains("another directory than `run_dir`")
    );
}

#[test]
fn a_child_joins_its_parent_s_family_and_has_its_own_interval() {
    let text = "[tenant.a]\naddress6 = '::1'\n[tenant.b]\naddress6 = '::2'\nparent = 'a'\ninterval = '10ms'";
    let [a, b] = [0, 1].map(|place| parse(text).unwrap().tenants[place].limits);
    assert!(a.family.is_some() && a.family == b.family && b.outward && !a.outward);
    assert_eq!((a.interval, b.interval), (None, Some(10 * MILLIS)));
}

#[cfg(target_arch = "x86_64")]
#[tokio::test]
async fn the_printed_domain_has_no_more_regions_than_a_vm_takes() {
    let text =
        "[vm]\nimage = 'i'\nnetwork = 'none'\nspare_regions = 128\n[tenant.a]\naddress = '192.0.2.7/24'";
    let domain = pacer_control::libvirt::domain(&parse(text).unwrap()).await.unwrap();
    assert_eq!(domain.matches("<shmem ").count(), 128);
}
