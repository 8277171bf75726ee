use std::os::unix::fs::PermissionsExt;

use clap::{Parser, ValueEnum};
use pacer_user::{Config, Name};
use tempfile::TempDir;

use super::*;
use crate::Cli;

fn args(preset: Preset, dir: &Path) -> Args {
    Args { preset, dir: dir.into(), server: address("[fe80::1%2]:7443").unwrap(), to: None }
}

/// The words of each indented line, as a shell reads them.
fn commands(text: &str) -> Vec<Vec<String>> {
    let lines = text.lines().filter_map(|line| line.strip_prefix("    "));
    lines.map(|line| shlex::split(line.trim_end_matches(" &")).unwrap()).collect()
}

#[test]
fn each_preset_loads_and_its_commands_parse() {
    for &preset in Preset::value_variants() {
        let home = TempDir::new().unwrap();
        let dir = home.path().join("it's $new");
        let mut commands = commands(&init(&args(preset, &dir)).unwrap());
        assert_eq!(commands[0], ["cd", dir.to_str().unwrap()]);

        let classes = Config::load(dir.join("classes.toml")).unwrap().classes;
        assert_eq!(classes[0].name, Name::DEFAULT);
        key::load(dir.join(KEY)).unwrap();
        assert_eq!(fs::metadata(dir.join(KEY)).unwrap().permissions().mode() & 0o077, 0);

        if let Preset::Ssh = preset {
            let config = fs::read_to_string(dir.join("ssh_config")).unwrap();
            commands.extend(self::commands(&config.replace("ProxyCommand ", "").replace("%%", "%")));
        }
        commands.retain(|words| words[0] == "pacer");
        assert!(commands.len() >= 4, "{commands:?}");
        for words in commands {
            assert!(words.iter().any(|word| word == "[fe80::1%2]:7443"), "{words:?}");
            Cli::try_parse_from(&words).unwrap_or_else(|error| panic!("{words:?}: {error}"));
        }
    }
}

#[test]
fn one_file_in_the_way_stops_all_writing() {
    for name in ["classes.toml", "ssh_config", KEY] {
        let dir = TempDir::new().unwrap();
        fs::create_dir(dir.path().join("keys")).unwrap();
        fs::write(dir.path().join(name), "mine").unwrap();
        let error = init(&args(Preset::Ssh, dir.path())).unwrap_err().to_string();
        assert!(error.contains(name) && error.contains("already exists"), "{error}");
        for other in ["classes.toml", "ssh_config", KEY] {
            let text = fs::read_to_string(dir.path().join(other)).ok();
            assert_eq!(text.as_deref(), (other == name).then_some("mine"));
        }
    }
}

#[test]
fn a_host_cannot_carry_other_text_into_a_file() {
    for text in ["a b:1", "a\nHost b:1", "$(a):1", "-a:1", "host"] {
        assert!(address(text).is_err(), "{text}");
    }
}
