//! `pacer-controller` between the API server and two real supervisors, each process with its own service account's token.

mod isolation;
mod lifecycle;
mod provider;
mod rights;
mod scale;

use anyhow::{Context, Result};
use pacer_rig::kubernetes;
use pacer_rig::process::CommandExt;
use pacer_rig::recipe::Recipe;

use self::provider::Provider;
pub use self::scale::bench;
use super::Fleet;

/// The parts share one set of processes, which take longer to start than most of them take to run.
pub(super) fn check(Fleet { pacer, scratch, cluster, nodes, .. }: &Fleet) -> Result<()> {
    let mut provider = Provider::start(pacer, scratch, cluster, nodes)?;
    let outcome = (|| {
        lifecycle::check(&mut provider).context("in the life of a Tenant")?;
        isolation::check(&mut provider).context("between namespaces")?;
        rights::check(&provider).context("in the rights")?;
        follow_the_guide(&provider).context("in the guide")
    })();
    outcome.and(provider.uninstall())
}

fn follow_the_guide(provider: &Provider) -> Result<()> {
    let Provider { pacer, scratch, cluster, .. } = provider;
    let mut guide = Recipe::open_page("docs/operate/kubernetes-provider.md".into(), pacer, scratch)?;
    guide.programs.push(kubernetes::programs());
    for step in ["create namespace", "label namespace", "annotate namespace", "kubectl apply", "kubectl wait"]
    {
        guide.command(&cluster.host, step)?.envs(cluster.environment()).read()?;
    }
    provider.served("bakery/web", 2).map(drop)
}
