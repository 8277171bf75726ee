//! A container's process, confined as runc would confine it, but for cgroups and seccomp.

use std::ffi::CString;
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt as _;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, unshare};
use rustix::mount::{self, MountFlags, MountPropagationFlags};
use rustix::process::{Gid, Resource, Rlimit, Uid, chdir, chroot, setrlimit};
use rustix::thread::{self, CapabilitySet};

use crate::netns::Namespace;
use crate::process::{CommandExt, Process};
use crate::scratch::Scratch;

const DEVICES: [&str; 4] = ["/dev/null", "/dev/zero", "/dev/random", "/dev/urandom"];

/// A file or a directory of the host, in a container.
#[derive(Clone)]
pub(super) struct Mount {
    pub(super) source: PathBuf,
    pub(super) target: String,
    pub(super) read_only: bool,
}

/// What a container may see and do.
pub(super) struct Sandbox<'a> {
    pub(super) root: &'a Path,
    pub(super) read_only: bool,
    pub(super) mounts: Vec<Mount>,
    pub(super) user: u32,
    pub(super) group: u32,
    pub(super) more_groups: Vec<u32>,
    /// The bounding set. As under containerd and CRI-O, none is ambient, so only root gets them.
    pub(super) capabilities: CapabilitySet,
    pub(super) no_new_privileges: bool,
}

impl Sandbox<'_> {
    /// Starts `command` as the first process of new mount and PID namespaces.
    pub(super) fn spawn(
        &self,
        scratch: &Scratch,
        network: &Namespace,
        name: &str,
        mut command: Command,
    ) -> Result<Process> {
        let root = scratch.path("container");
        // A copy in links, which takes the mount points and leaves the image as it is.
        Command::new("cp").args(["--archive", "--link"]).args([self.root, &root]).run()?;
        // On a thread that ends here, since it leaves its own namespaces to make those of its child.
        network.open(|| {
            unshare(CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWPID)?;
            let ready = self.mount(&root).and_then(|()| self.confine(&root, &mut command));
            Ok(ready.and_then(|()| Process::spawn(scratch, name, &mut command)))
        })?
    }

    fn mount(&self, root: &Path) -> Result<()> {
        mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
        mount::mount_bind(root, root)?;
        fs::create_dir(root.join("proc"))?;
        let devices =
            DEVICES.map(|path| Mount { source: path.into(), target: path.into(), read_only: false });
        for Mount { source, target, read_only } in devices.iter().chain(&self.mounts) {
            let bind = |point: PathBuf| {
                if source.is_dir() {
                    fs::create_dir_all(&point)?;
                } else {
                    fs::create_dir_all(point.parent().unwrap_or(root))?;
                    File::options().create(true).append(true).open(&point)?;
                }
                mount::mount_bind(source, &point)?;
                if *read_only { make_read_only(&point) } else { Ok(()) }
            };
            bind(root.join(target.trim_start_matches('/')))
                .with_context(|| format!("cannot mount {target}"))?;
        }
        if self.read_only {
            make_read_only(root)?;
        }
        Ok(())
    }

    #[expect(unsafe_code, reason = "only a process in the new PID namespace can mount its /proc")]
    fn confine(&self, root: &Path, command: &mut Command) -> Result<()> {
        let root = CString::new(root.as_os_str().as_bytes())?;
        let (user, group) = (Uid::from_raw(self.user), Gid::from_raw(self.group));
        let groups: Vec<_> =
            [self.group].iter().chain(&self.more_groups).map(|&id| Gid::from_raw(id)).collect();
        let dropped = thread::capabilities(None)?.permitted - self.capabilities;
        let no_new_privileges = self.no_new_privileges;
        let enter = move || {
            chroot(&root)?;
            chdir(c"/")?;
            mount::mount(c"proc", c"/proc", c"proc", MountFlags::NOSUID | MountFlags::NODEV, None)?;
            setrlimit(Resource::Rtprio, Rlimit { current: Some(0), maximum: Some(0) })?;
            dropped.iter().try_for_each(thread::remove_capability_from_bounding_set)?;
            let inheritable = CapabilitySet::empty();
            thread::set_capabilities(
                None,
                thread::CapabilitySets { inheritable, ..thread::capabilities(None)? },
            )?;
            if no_new_privileges {
                thread::set_no_new_privs(true)?;
            }
            thread::set_thread_groups(&groups)?;
            thread::set_thread_gid(group)?;
            Ok(thread::set_thread_uid(user)?)
        };
        // SAFETY: between the fork and the exec, `enter` makes only system calls. It neither allocates nor locks.
        unsafe { command.pre_exec(enter) };
        Ok(())
    }
}

fn make_read_only(mount_point: &Path) -> io::Result<()> {
    Ok(mount::mount_remount(mount_point, MountFlags::BIND | MountFlags::RDONLY, "")?)
}
