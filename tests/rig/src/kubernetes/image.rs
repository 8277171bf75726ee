//! Container images, unpacked.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::Result;
use pacer_build::tools::{BUSYBOX, SKOPEO, UMOCI};
use serde::Deserialize;
use serde_json::Value;

use crate::process::CommandExt;
use crate::scratch::Scratch;

/// An image's files, and how it runs unless a pod says otherwise.
pub struct Image {
    /// Its root directory.
    pub root: PathBuf,
    /// The `config` of its configuration.
    pub config: ImageConfig,
}

/// The part of the OCI image specification's `config` that a pod inherits.
#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub struct ImageConfig {
    /// A user and a group, as `UID:GID`.
    pub user: String,
    /// Variables, as `NAME=VALUE`.
    pub env: Vec<String>,
    /// What a container's `command` replaces.
    pub entrypoint: Vec<String>,
    /// What its `args` replace.
    pub cmd: Vec<String>,
}

impl Image {
    /// Unpacks an OCI archive. skopeo and umoci each check every digest.
    pub fn unpack(scratch: &Scratch, archive: &Path) -> Result<Self> {
        let (layout, root) = (format!("{}:image", scratch.path("layout").display()), scratch.path("rootfs"));
        let [from, to] = [format!("oci-archive:{}", archive.display()), format!("oci:{layout}")];
        SKOPEO.command().args(["copy", "--quiet", &from, &to]).read()?;
        UMOCI.command().args(["raw", "unpack", "--image", &layout]).arg(&root).read()?;
        let mut whole: Value =
            serde_json::from_str(&SKOPEO.command().args(["inspect", "--config", &to]).read()?)?;
        Ok(Self { root, config: serde_json::from_value(whole["config"].take())? })
    }

    /// Stands in for the image of a web server that is not root. It serves `page` at `/`, on port 8080.
    pub fn web_server(scratch: &Scratch, page: &[u8]) -> Result<Self> {
        let root = scratch.path("rootfs");
        fs::create_dir_all(root.join("bin"))?;
        fs::create_dir(root.join("www"))?;
        fs::write(root.join("www/index.html"), page)?;
        fs::copy(BUSYBOX.path()?, root.join("bin/busybox"))?;
        for applet in ["sh", "httpd"] {
            symlink("busybox", root.join("bin").join(applet))?;
        }
        // The first process of a container gets no signal that it does not handle.
        let script = "trap 'exit 0' TERM; httpd -f -p 8080 -h /www & wait";
        let entrypoint = ["/bin/sh", "-c", script].map(str::to_owned).into();
        let env = vec!["PATH=/bin".into()];
        Ok(Self { root, config: ImageConfig { user: "101:101".into(), env, entrypoint, cmd: Vec::new() } })
    }
}
