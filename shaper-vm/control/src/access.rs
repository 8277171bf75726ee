//! Which Unix user or group, beside the supervisor's own, may use a socket or a region.

use std::os::unix::fs::{PermissionsExt, chown};
use std::path::Path;
use std::{fs, io};

use anyhow::{Context, Result};
use nix::unistd::{Group, User};
use rustix::fs::{XattrFlags, setxattr};
use rustix::io::Errno;
use rustix::process::geteuid;
use tokio::net::UnixStream;

/// Linux's form of a POSIX access control list: a version, and then entries in the order of their tags.
mod acl {
    pub(super) const NAME: &str = "system.posix_acl_access";
    pub(super) const VERSION: u32 = 2;
    pub(super) const OWNER: u16 = 0x01;
    pub(super) const USER: u16 = 0x02;
    pub(super) const OWNING_GROUP: u16 = 0x04;
    pub(super) const GROUP: u16 = 0x08;
    pub(super) const MASK: u16 = 0x10;
    pub(super) const OTHERS: u16 = 0x20;
    pub(super) const READ_WRITE: u16 = 6;
    pub(super) const NO_ID: u32 = u32::MAX;
}

/// The default admits only root and the supervisor's user.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Access {
    user: Option<u32>,
    group: Option<u32>,
}

impl Access {
    /// Each is a name or a number.
    pub(crate) fn look_up(user: Option<&str>, group: Option<&str>) -> Result<Self> {
        let id = |kind: &str, name: &str, find: fn(&str) -> nix::Result<Option<u32>>| {
            let number = name.parse().ok().filter(|&id| id != acl::NO_ID);
            (number.map_or_else(|| find(name), |id| Ok(Some(id))))
                .with_context(|| format!("cannot look up the {kind} {name:?}"))?
                .with_context(|| format!("there is no {kind} {name:?}; create it, or give its number"))
        };
        let user =
            user.map(|name| id("user", name, |name| Ok(User::from_name(name)?.map(|it| it.uid.into()))));
        let group =
            group.map(|name| id("group", name, |name| Ok(Group::from_name(name)?.map(|it| it.gid.into()))));
        Ok(Self { user: user.transpose()?, group: group.transpose()? })
    }

    /// Lets these and no others read and write a file of ours.
    ///
    /// An access control list needs no privilege. Where the file system has none, the file's owner and group are changed.
    pub(crate) fn grant(self, path: &Path) -> io::Result<()> {
        let named = self != Self::default();
        let entries = [
            Some((acl::OWNER, acl::READ_WRITE, acl::NO_ID)),
            self.user.map(|id| (acl::USER, acl::READ_WRITE, id)),
            Some((acl::OWNING_GROUP, 0, acl::NO_ID)),
            self.group.map(|id| (acl::GROUP, acl::READ_WRITE, id)),
            named.then_some((acl::MASK, acl::READ_WRITE, acl::NO_ID)),
            Some((acl::OTHERS, 0, acl::NO_ID)),
        ];
        let mut list = acl::VERSION.to_le_bytes().to_vec();
        for (tag, rights, id) in entries.into_iter().flatten() {
            list.extend([&tag.to_le_bytes()[..], &rights.to_le_bytes(), &id.to_le_bytes()].concat());
        }
        match setxattr(path, acl::NAME, &list, XattrFlags::empty()) {
            Err(Errno::OPNOTSUPP) => {
                chown(path, self.user.or(Some(geteuid().as_raw())), self.group)?;
                fs::set_permissions(path, PermissionsExt::from_mode(self.group.map_or(0o600, |_| 0o660)))
            }
            outcome => Ok(outcome?),
        }
    }

    /// Whether the process that connected may be served. This holds even if the socket's mode is widened.
    pub(crate) fn admits(self, peer: &UnixStream) -> bool {
        let Ok(credentials) = peer.peer_cred() else { return false };
        [Some(0), Some(geteuid().as_raw()), self.user].contains(&Some(credentials.uid()))
            || self.group.is_some_and(|group| credentials.gid() == group || groups_of(peer).contains(&group))
    }
}

/// The supplementary groups that a peer had when it connected, or none if it had over 1,024.
#[expect(unsafe_code, reason = "no crate that we use has SO_PEERGROUPS")]
fn groups_of(peer: &UnixStream) -> Vec<u32> {
    use std::os::fd::AsRawFd;
    const MAX_GROUPS: libc::socklen_t = 1024;
    const SIZE: libc::socklen_t = u32::BITS / 8;
    let (mut groups, mut length) = (vec![0_u32; MAX_GROUPS as usize], MAX_GROUPS * SIZE);
    let (socket, buffer) = (peer.as_raw_fd(), groups.as_mut_ptr().cast());
    // SAFETY: the kernel writes at most `length` bytes, which the buffer has, and any bytes make a `u32`.
    let failed =
        unsafe { libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERGROUPS, buffer, &raw mut length) };
    groups.truncate(if failed == 0 { (length / SIZE) as usize } else { 0 });
    groups
}
