//! The public C interface: the headers of the guest driver and of fixed-time sections.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use pacer_build::command::CommandExt;
use pacer_build::tools::GCC;
use pacer_build::workspace;
use pacer_rig::scratch::Scratch;

use crate::release::Release;

/// From the top of a source tree.
const HEADERS: [&str; 2] =
    ["guest-driver/include/pacer.h", "shaper-vm/fixed-time/include/pacer_fixed_time.h"];

/// Every C program of the release compiles against today's headers, and links with today's library.
pub(crate) fn programs(release: Release) -> Result<()> {
    workspace::cargo()
        .args(["rustc", "--quiet", "-p", "pacer-fixed-time", "--crate-type", "staticlib"])
        .run()?;
    let (library, source) = (workspace::target_dir()?.join("debug/libpacer_fixed_time.a"), release.source()?);
    let mut programs = workspace::files_under(&source)?;
    programs.retain(|file| file.extension().is_some_and(|extension| extension == "c"));
    ensure!(!programs.is_empty(), "there is no C program in {}", source.display());
    Scratch::with(|scratch| {
        programs.iter().try_for_each(|program| {
            let mut gcc = gcc(&workspace::root(), &source.join(program), &scratch.path("program"));
            gcc.arg("-Wl,--gc-sections").arg(&library).read().map(drop)
        })
    })
}

/// Each constant, struct, member and function of the release's headers is the same in today's.
pub(crate) fn headers(release: Release) -> Result<()> {
    let source = release.source()?;
    Scratch::with(|scratch| {
        for header in HEADERS {
            let name = Path::new(header).file_name().context("a header has a name")?.display();
            let text = fs::read_to_string(source.join(header))?;
            let program =
                format!("{PRELUDE}#include \"{name}\"\nint main(void)\n{{\n{}}}\n", statements(&text)?);
            let program = scratch.write("facts.c", program)?;
            let released = facts(scratch, &source, &program)?;
            let today =
                facts(scratch, &workspace::root(), &program).with_context(|| format!("today's {header}"))?;
            let lines = |facts: &BTreeSet<String>, other| {
                facts.difference(other).map(|fact| format!("\n  {fact}")).collect::<String>()
            };
            ensure!(
                released.is_subset(&today),
                "{header} had:{}\nand today has:{}",
                lines(&released, &today),
                lines(&today, &released)
            );
        }
        Ok(())
    })
}

const PRELUDE: &str = r#"#include <stddef.h>
#include <stdio.h>
#define CONSTANT(name) printf("%s = %lld\n", #name, (long long)(name))
#define STRUCT(s) printf("struct %s: size %zu, alignment %zu\n", #s, sizeof(struct s), _Alignof(struct s))
#define MEMBER(s, m) printf("%s.%s: offset %zu, size %zu\n", #s, #m, offsetof(struct s, m), sizeof(((struct s *)0)->m))
"#;

/// C statements that print the value of each constant of a header, and the layout of each struct.
fn statements(header: &str) -> Result<String> {
    let mut parts = header.split("/*");
    let first = parts.next();
    let code: String =
        first.into_iter().chain(parts.filter_map(|part| Some(part.split_once("*/")?.1))).collect();

    let mut statements = String::new();
    // The struct that is open, and the members so far of it and of each struct or union that is open inside it.
    let (mut name, mut open) = ("", Vec::<Vec<String>>::new());
    for line in code.lines() {
        let words: Vec<_> = line.split_whitespace().collect();
        match words[..] {
            ["#define", constant, _, ..] => statements += &format!("CONSTANT({constant});\n"),
            ["struct", tag, "{"] => (name, open) = (tag, vec![Vec::new()]),
            _ if open.is_empty() => {}
            [] => {}
            ["struct" | "union", "{"] => open.push(Vec::new()),
            [.., declarator] => {
                ensure!(
                    declarator.ends_with(';') && !line.contains([',', '(', ':']),
                    "cannot parse {line:?} in struct {name}"
                );
                let member =
                    declarator.trim_start_matches(['*', '}']).split(['[', ';']).next().unwrap_or_default();
                let mut members =
                    if words[0].starts_with('}') { open.pop().unwrap_or_default() } else { Vec::new() };
                if !member.is_empty() {
                    let index = if declarator.contains('[') { "[0]" } else { "" };
                    members.iter_mut().for_each(|inner| *inner = format!("{member}{index}.{inner}"));
                    // A later version may put reserved space to use.
                    members.extend((member != "reserved").then(|| member.to_owned()));
                }
                if let Some(outer) = open.last_mut() {
                    outer.append(&mut members);
                } else {
                    statements += &format!("STRUCT({name});\n");
                    statements.extend(members.iter().map(|member| format!("MEMBER({name}, {member});\n")));
                }
            }
        }
    }
    Ok(statements)
}

/// What `program` prints with the headers of the source tree `root`, and the prototypes in those headers.
fn facts(scratch: &Scratch, root: &Path, program: &Path) -> Result<BTreeSet<String>> {
    let (binary, prototypes) = (scratch.path("facts"), scratch.path("prototypes"));
    gcc(root, program, &binary).arg("-aux-info").arg(&prototypes).read()?;
    let (printed, prototypes) = (Command::new(binary).read()?, fs::read_to_string(prototypes)?);
    let prototypes = prototypes.lines().filter_map(|line| Some(line.split_once("*/ ")?.1));
    Ok(printed.lines().chain(prototypes.filter(|line| line.contains("pacer_"))).map(String::from).collect())
}

/// Compiles `source` with the headers of the source tree `root`.
fn gcc(root: &Path, source: &Path, output: &Path) -> Command {
    let includes: [PathBuf; 2] = HEADERS.map(|header| root.join(header).with_file_name(""));
    let mut gcc = GCC.command();
    gcc.args(["-Wall", "-Wextra", "-Werror", "-Wno-deprecated-declarations"])
        .arg(source)
        .arg("-o")
        .arg(output);
    for include in includes {
        gcc.arg("-I").arg(include);
    }
    gcc
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_constant_and_member_is_found() -> Result<()> {
        let header = "#define GUARD\n#define A (1 << 2) /* or\n#define B 1 */\nstruct s {\n__u8 ip[16];\n\
            union {\nint a;\nchar *b;\n};\nstruct {\nint n;\n} list[4];\nint reserved[2];\n};\nint f(struct s *s);\n";
        let members = ["ip", "a", "b", "list[0].n", "list"].map(|member| format!("MEMBER(s, {member});\n"));
        assert_eq!(statements(header)?, format!("CONSTANT(A);\nSTRUCT(s);\n{}", members.concat()));
        assert!(statements("struct s {\nint a, b;\n};").is_err());
        Ok(())
    }
}
