//! The `memory` that was just enough for a release is enough today, for any quotas.

use std::fs;

use anyhow::{Context, Result, bail};
use pacer_rig::admin::Admin;
use pacer_rig::pacer::Pacer;
use pacer_rig::scratch::Scratch;

use crate::Versions;
use crate::compare::same_values;
use crate::provider::terms_in_force;

const HOSTED: &str = "run_dir = 'run'\nstate_dir = 'state'\n[shaper]\nspin = false\nrealtime = false\n";
/// The words before the size that a refusal asks for.
const TENANT_NEEDS: &str = "needs a `memory` of at least ";
const VM_NEEDS: &str = "restart with memory = \"";

/// The lines of a tenant with each combination of quotas.
fn quotas() -> Vec<String> {
    let choices: [&[&str]; 4] = [
        &["", "tunnels = 1", "tunnels = 60", "tunnels = 1024"],
        &["", "exchanges = 1", "exchanges = 300"],
        &["", "classes = 1"],
        &["", "outward = true"],
    ];
    choices.iter().fold(vec![String::new()], |all, lines| {
        all.iter().flat_map(|others| lines.iter().map(move |line| format!("{others}{line}\n"))).collect()
    })
}

fn hosted_tenant(number: usize, quotas: &str, memory: usize) -> String {
    format!("[tenant.t{number}]\naddress = '127.0.0.1'\nport = 0\n{quotas}memory = '{memory}M'\n")
}

fn vm_tenant(number: usize, quotas: &str, memory: usize) -> String {
    format!(
        "[tenant.t{number}]\naddress = '192.0.2.7/24'\nport = {}\n{quotas}memory = '{memory}M'\n",
        number + 1
    )
}

fn vm(memory: usize) -> String {
    format!("[vm]\nimage = 'image'\nnetwork = 'none'\nregions = 'files'\nmemory = '{memory}M'\n")
}

/// Has `pacer` read a `shaper.toml` without starting anything, and returns the error if there is one.
fn refusal(scratch: &Scratch, pacer: &Pacer, text: &str) -> Result<Option<String>> {
    let admin = Admin { pacer, file: scratch.write("shaper.toml", text)? };
    Ok(admin.run("shaper libvirt --tenant t0").err().map(|error| format!("{error:#}")))
}

/// The mebibytes that follow `words` in a refusal.
fn size_after(refusal: &str, words: &str) -> Result<usize> {
    let size = refusal.split_once(words).and_then(|(_, rest)| rest.split_once('M')?.0.parse().ok());
    size.with_context(|| format!("this refusal names no size: {refusal}"))
}

/// The least `memory` that the release accepts for the one tenant of a file that gives it too little.
fn least(&Versions { released, scratch, .. }: &Versions<'_>, text: &str) -> Result<usize> {
    size_after(&refusal(scratch, released, text)?.context("1M is enough for a tenant")?, TENANT_NEEDS)
}

/// Both versions run all of the tenants, each with its least `memory`, and give them the same terms.
pub(crate) fn hosted(versions: &Versions<'_>) -> Result<()> {
    let mut text = HOSTED.to_owned();
    for (number, quotas) in quotas().iter().enumerate() {
        text += &hosted_tenant(number, quotas, least(versions, &hosted_tenant(0, quotas, 1))?);
    }
    let file = versions.scratch.path("shaper.toml");
    fs::write(&file, text)?;
    let released = terms_in_force(versions.scratch, versions.released, &file).context("the release")?;
    same_values(&released, &terms_in_force(versions.scratch, versions.today, &file)?)
}

/// The VM's tenants share its heap. One with `memory` to spare may not take more of that than it did.
pub(crate) fn in_vm(versions: &Versions<'_>) -> Result<()> {
    let &Versions { released, today, scratch } = versions;
    for group in quotas().chunks(6) {
        let mut tenants = String::new();
        for (place, quotas) in group.iter().enumerate() {
            let least = least(versions, &(vm(2048) + &vm_tenant(0, quotas, 1)))?;
            tenants +=
                &(vm_tenant(2 * place, quotas, least) + &vm_tenant(2 * place + 1, quotas, least + 1 + place));
        }
        // Each refusal names the size that holds one more tenant.
        let mut memory = 32;
        while let Some(refusal) = refusal(scratch, released, &(vm(memory) + &tenants))? {
            memory = size_after(&refusal, VM_NEEDS)?;
        }
        let text = vm(memory) + &tenants;
        if let Some(refusal) = refusal(scratch, today, &text)? {
            bail!("{refusal}\nThe release accepts this file:\n{text}");
        }
    }
    Ok(())
}
