//! `shaper.toml`.

use pacer_abi::MILLIS;
use pacer_control::config::Config;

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
        ("[vm]\nimage = 'i'\n[shaper]\nspin = true", 4, "hosted shaper only"),
        ("[vm]\nimage = 'i'\n[tenant.a]\naddress = '10.0.2.15'", 4, "its prefix"),
        ("[vm]\nimage = 'i'\n[tenant.a]\naddress = '10.0.2.15/24'", 3, "add forward"),
        ("[tenant.'../a']", 1, "rename"),
        ("[tenant.a]\naddress6 = '::1'\n[tenant.b]\naddress6 = '::1'", 3, "same address and port as `a`"),
    ] {
        let error = parse(text).unwrap_err();
        assert!(error.starts_with(&format!("/etc/shaper.toml:{line}: ")) && error.contains(fix), "{error}");
    }
}
