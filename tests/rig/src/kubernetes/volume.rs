//! A pod's volumes, laid out as a kubelet lays them out.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;

use super::Cluster;
use super::pod::{field, id, items, text};
use crate::process::wait_until;

type Files = BTreeMap<String, Vec<u8>>;

/// The volumes of one pod.
pub(super) struct Volumes<'a> {
    pub(super) cluster: &'a Cluster<'a>,
    /// Stands for the root of the node's file system.
    pub(super) node_root: PathBuf,
    /// Holds the volumes that are the pod's own.
    pub(super) dir: PathBuf,
}

impl Volumes<'_> {
    /// Makes a volume of `pod` or brings it up to date. Returns its directory, and whether it is always read-only.
    pub(super) fn sync(&self, pod: &Value, volume: &Value) -> Result<(PathBuf, bool)> {
        let (name, fs_group) = (text(&volume["name"])?, id(&pod["spec"]["securityContext"]["fsGroup"]));
        let own = self.dir.join(name);
        let (kind, source) = kind(volume)?;
        match kind {
            "hostPath" => Ok((self.host_path(source)?, false)),
            "persistentVolumeClaim" => {
                let path = in_namespace(pod, "persistentvolumeclaims", &source["claimName"])?;
                let claim = self.cluster.wait_for(&path, |claim| claim["status"]["phase"] == "Bound")?;
                let bound =
                    self.get(&format!("/api/v1/persistentvolumes/{}", text(&claim["spec"]["volumeName"])?))?;
                Ok((self.host_path(&bound["spec"]["hostPath"])?, source["readOnly"] == true))
            }
            "emptyDir" => {
                fs::create_dir_all(&own)?;
                set_access(&own, if fs_group.is_some() { 0o2777 } else { 0o777 }, fs_group)?;
                Ok((own, false))
            }
            _ => {
                let mode = id(&source["defaultMode"]).context("the API server gave no defaultMode")?;
                let mode = if fs_group.is_some() { mode | 0o440 } else { mode };
                project(&own, &self.files(pod, kind, source)?, mode, fs_group)?;
                Ok((own, true))
            }
        }
    }

    fn host_path(&self, source: &Value) -> Result<PathBuf> {
        let dir = self.node_root.join(text(&source["path"])?.trim_start_matches('/'));
        if source["type"] == "DirectoryOrCreate" && !dir.exists() {
            fs::create_dir_all(&dir)?;
            set_access(&dir, 0o755, None)?;
        }
        // A kubelet tries again until it is there.
        wait_until(&format!("the host's {}", source["path"]), || Ok(dir.is_dir()))?;
        Ok(dir)
    }

    fn files(&self, pod: &Value, kind: &str, source: &Value) -> Result<Files> {
        let data = |resource, name| -> Result<BTreeMap<String, String>> {
            Ok(serde_json::from_value(self.get(&in_namespace(pod, resource, name)?)?["data"].take())?)
        };
        let file = |item: &Value, contents: &str| Ok((text(&item["path"])?.to_owned(), contents.into()));
        match kind {
            "configMap" => {
                Ok(data("configmaps", &source["name"])?.into_iter().map(|(k, v)| (k, v.into())).collect())
            }
            "secret" => (data("secrets", &source["secretName"])?.into_iter())
                .map(|(name, encoded)| Ok((name, BASE64_STANDARD.decode(encoded)?)))
                .collect(),
            "serviceAccountToken" => [file(source, &self.cluster.token(pod)?)].into_iter().collect(),
            "downwardAPI" => {
                items(&source["items"]).map(|item| file(item, field(pod, &item["fieldRef"])?)).collect()
            }
            "projected" => items(&source["sources"]).try_fold(Files::new(), |mut all, part| {
                let (kind, source) = self::kind(part)?;
                all.extend(self.files(pod, kind, source)?);
                Ok(all)
            }),
            _ => bail!("the rig has no volume of the kind {kind}"),
        }
    }

    fn get(&self, path: &str) -> Result<Value> {
        self.cluster.get(path)?.with_context(|| format!("there is no {path}"))
    }
}

/// The name and the value of the entry that says where a volume's files come from.
fn kind(volume: &Value) -> Result<(&str, &Value)> {
    let found = volume.as_object().into_iter().flatten().find(|(key, _)| *key != "name");
    found.map(|(kind, source)| (kind.as_str(), source)).with_context(|| format!("{volume} has no source"))
}

fn in_namespace(pod: &Value, resource: &str, name: &Value) -> Result<String> {
    Ok(format!("/api/v1/namespaces/{}/{resource}/{}", text(&pod["metadata"]["namespace"])?, text(name)?))
}

/// Each file is a link through the link `..data`, which one rename points at a new directory with all of them.
fn project(dir: &Path, files: &Files, mode: u32, group: Option<u32>) -> Result<()> {
    fs::create_dir_all(dir)?;
    set_access(dir, 0o1777, group)?;
    let new = tempfile::Builder::new().prefix("..").tempdir_in(dir)?.keep();
    set_access(&new, 0o755, group)?;
    for (name, contents) in files {
        fs::write(new.join(name), contents)?;
        set_access(&new.join(name), mode, group)?;
    }
    let (data, old) = (dir.join("..data"), dir.join("..data").canonicalize());
    symlink(new.strip_prefix(dir)?, dir.join("..data_tmp"))?;
    fs::rename(dir.join("..data_tmp"), &data)?;
    for name in files.keys().filter(|name| !dir.join(name).is_symlink()) {
        symlink(Path::new("..data").join(name), dir.join(name))?;
    }
    if let Ok(old) = old {
        for file in old.read_dir()? {
            let link = dir.join(file?.file_name());
            if !link.exists() {
                fs::remove_file(link)?;
            }
        }
        fs::remove_dir_all(old)?;
    }
    Ok(())
}

fn set_access(path: &Path, mode: u32, group: Option<u32>) -> Result<()> {
    chown(path, None, group)?;
    Ok(fs::set_permissions(path, Permissions::from_mode(mode))?)
}
