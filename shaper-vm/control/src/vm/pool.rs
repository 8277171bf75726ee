//! The VM's regions: one for each tenant, and spares for tenants yet to come.
//!
//! Nothing can take a mapping away from a departed tenant. So its region is wiped and then lies idle
//! until the next boot puts new memory in its place, unless the provider sets `reuse_regions`.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{FileExt, OpenOptionsExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{FallocateFlags, IFlags, OFlags, fallocate, ioctl_getflags, statfs};
use tracing::warn;

use crate::access::Access;
use crate::config::{Regions, Tenant, Vm};

const TMPFS_MAGIC: i128 = 0x0102_1994;

pub(crate) struct Pool {
    directory: PathBuf,
    kind: Regions,
    size: usize,
    spares: usize,
    reuse: bool,
    /// In the order in which the VM has them.
    regions: Vec<Region>,
}

struct Region {
    file: File,
    owner: Owner,
    /// Whether a guest may have mapped it.
    exposed: bool,
    /// Whether its protection was lifted for a boot.
    was_protected: bool,
}

impl Region {
    fn new(file: File, owner: Owner) -> Self {
        Self { file, exposed: owner != Owner::Nobody, owner, was_protected: false }
    }

    /// Lets it be opened by name, and returns whether it was protected. It is, once a guest has had it from its socket.
    fn unprotect(&self) -> io::Result<bool> {
        let is_protected = ioctl_getflags(&self.file).is_ok_and(|flags| flags.contains(IFlags::IMMUTABLE));
        if is_protected {
            pacer_hosted::protect_region(&self.file, false)?;
        }
        Ok(is_protected)
    }
}

#[derive(PartialEq)]
enum Owner {
    Nobody,
    Tenant(String),
    Departed,
}

impl Pool {
    /// Makes or reopens the tenants' regions, and removes those of any others.
    pub(crate) fn new(vm: &Vm, directory: &Path, tenants: &[Tenant]) -> Result<Self> {
        let mut pool = Self {
            directory: directory.into(),
            kind: vm.regions,
            size: vm.region_size,
            spares: vm.spare_regions,
            reuse: vm.reuse_regions,
            regions: Vec::new(),
        };
        if pool.kind == Regions::Files && i128::from(statfs(directory)?.f_type) != TMPFS_MAGIC {
            warn!("{} is not on a tmpfs, so tenants' keys and data will reach a disk", directory.display());
        }
        for entry in fs::read_dir(directory)? {
            let path = entry?.path();
            let kept = pool.kind == Regions::Files
                && !path.is_symlink()
                && tenants.iter().any(|tenant| tenant_path(directory, &tenant.name) == path);
            if !kept && path.extension().is_some_and(|it| it == "region" || it == "spare-region") {
                fs::remove_file(&path).with_context(|| format!("cannot remove {}", path.display()))?;
            }
        }
        for tenant in tenants {
            let file = pool.make(&tenant_path(directory, &tenant.name))?;
            mark(&file)?;
            pool.regions.push(Region::new(file, Owner::Tenant(tenant.name.clone())));
        }
        Ok(pool)
    }

    /// Readies the regions for a boot, and returns the paths at which QEMU finds them. Call [`Self::booted`] after it.
    pub(crate) fn prepare(&mut self) -> Result<Vec<PathBuf>> {
        for number in 0..self.regions.len() {
            let region = &mut self.regions[number];
            region.was_protected |= region.unprotect()?;
            if self.regions[number].owner == Owner::Departed {
                self.regions[number] = self.make_spare(number)?;
            } else if self.kind == Regions::Files {
                // A file that was shrunk may be why the last VM died.
                self.set_size(&self.regions[number].file)?;
            }
        }
        while self.spares() < self.spares && self.regions.len() < pacer_admin::MAX_REGIONS {
            self.regions.push(self.make_spare(self.regions.len())?);
        }
        Ok(self.regions.iter().map(|region| proc_path(&region.file)).collect::<io::Result<_>>()?)
    }

    /// Protects again the regions that QEMU had to open, and fills any hole that a guest made meanwhile.
    pub(crate) fn booted(&mut self) -> io::Result<()> {
        for region in &mut self.regions {
            if std::mem::take(&mut region.was_protected) {
                pacer_hosted::protect_region(&region.file, true)?;
                pacer_hosted::Mapping::new(&region.file)?;
            }
        }
        Ok(())
    }

    /// The regions that new tenants could have.
    pub(crate) fn spares(&self) -> usize {
        self.regions.iter().filter(|region| self.is_spare(region)).count()
    }

    /// The number of a tenant's region. A new tenant gets a spare.
    pub(crate) fn assign(&mut self, name: &str) -> Result<usize> {
        let owner = Owner::Tenant(name.into());
        if let Some(number) = self.find(&owner) {
            return Ok(number);
        }
        let number = (self.find(&Owner::Nobody))
            .or_else(|| self.regions.iter().position(|region| self.is_spare(region)))
            .context("the VM has no spare region; restart `pacer shaper run`, with more `spare_regions`")?;
        self.wipe(number)?;
        mark(&self.regions[number].file)?;
        fs::rename(spare_path(&self.directory, number), tenant_path(&self.directory, name))?;
        self.regions[number].owner = owner;
        Ok(number)
    }

    /// A descriptor for a tenant's guest, which `access` may also open by name if it is a file.
    pub(crate) fn hand_over(&mut self, number: usize, access: Access) -> io::Result<OwnedFd> {
        self.regions[number].exposed = true;
        self.grant(number, access)?;
        Ok(self.regions[number].file.try_clone()?.into())
    }

    fn grant(&self, number: usize, access: Access) -> io::Result<()> {
        match &self.regions[number].owner {
            Owner::Tenant(name) if self.kind == Regions::Files => {
                access.grant(&tenant_path(&self.directory, name))
            }
            _ => Ok(()),
        }
    }

    /// Takes back the region, if it has one, of a tenant that the VM does not serve.
    pub(crate) fn release(&mut self, name: &str) -> io::Result<()> {
        let Some(number) = self.find(&Owner::Tenant(name.into())) else { return Ok(()) };
        self.grant(number, Access::default())?;
        let region = &mut self.regions[number];
        region.unprotect()?;
        region.owner = if region.exposed { Owner::Departed } else { Owner::Nobody };
        fs::rename(tenant_path(&self.directory, name), spare_path(&self.directory, number))?;
        self.wipe(number)
    }

    fn find(&self, owner: &Owner) -> Option<usize> {
        self.regions.iter().position(|region| region.owner == *owner)
    }

    fn is_spare(&self, region: &Region) -> bool {
        region.owner == Owner::Nobody || (self.reuse && region.owner == Owner::Departed)
    }

    fn wipe(&self, number: usize) -> io::Result<()> {
        let zeros = vec![0; 1 << 20];
        let file = &self.regions[number].file;
        (0..self.size).step_by(zeros.len()).try_for_each(|offset| file.write_all_at(&zeros, offset as u64))
    }

    fn make_spare(&self, number: usize) -> Result<Region> {
        let path = spare_path(&self.directory, number);
        match fs::remove_file(&path) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error.into()),
            _ => Ok(Region::new(self.make(&path)?, Owner::Nobody)),
        }
    }

    fn make(&self, path: &Path) -> Result<File> {
        let make = || match self.kind {
            Regions::Sealed => {
                let file = File::from(pacer_hosted::sealed_region(self.size / size_of::<u64>())?);
                file.set_permissions(Permissions::from_mode(0o600))?;
                symlink(proc_path(&file)?, path).map(|()| file)
            }
            Regions::Files => {
                let mut options = File::options();
                options.read(true).write(true).create(true).mode(0o600);
                let file = options.custom_flags(OFlags::NOFOLLOW.bits().cast_signed()).open(path)?;
                self.set_size(&file).map(|()| file)
            }
        };
        make()
            .with_context(|| format!("cannot make the region {} of {} MiB", path.display(), self.size >> 20))
    }

    /// Reserves the space too where it can, since a page that cannot be allocated later raises SIGBUS.
    fn set_size(&self, file: &File) -> io::Result<()> {
        file.set_len(self.size as u64)?;
        match fallocate(file, FallocateFlags::empty(), 0, self.size as u64) {
            Err(rustix::io::Errno::OPNOTSUPP) => Ok(()),
            outcome => Ok(outcome?),
        }
    }
}

impl Drop for Pool {
    /// Only a tenant's file is of use to the next supervisor, which also removes whatever this cannot.
    fn drop(&mut self) {
        for (number, region) in self.regions.iter().enumerate() {
            let _ = match &region.owner {
                Owner::Tenant(_) if self.kind == Regions::Files => Ok(()),
                Owner::Tenant(name) => fs::remove_file(tenant_path(&self.directory, name)),
                Owner::Nobody | Owner::Departed => fs::remove_file(spare_path(&self.directory, number)),
            };
        }
    }
}

/// Lets a guest that boots before the VM has formatted its region tell that from other shared memory.
fn mark(region: &File) -> io::Result<()> {
    region.write_all_at(&pacer_abi::layout::MAGIC.to_le_bytes(), 0)
}

pub(super) fn tenant_path(directory: &Path, name: &str) -> PathBuf {
    directory.join(format!("{name}.region"))
}

fn spare_path(directory: &Path, number: usize) -> PathBuf {
    directory.join(format!("{number}.spare-region"))
}

/// The path by which another process opens one of this one's files.
pub(super) fn proc_path(file: &File) -> io::Result<PathBuf> {
    Ok(fs::canonicalize("/proc/self")?.join(format!("fd/{}", file.as_raw_fd())))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Config;

    #[test]
    fn a_tenants_region_is_marked_before_the_vm_boots() -> Result<()> {
        let dir = tempfile::tempdir()?;
        let text = "[vm]\nimage = 'i'\nnetwork = 'none'\nregion_size = '4M'\n[tenant.first]\naddress = '192.0.2.7/24'";
        let config = Config::parse(text, &dir.path().join("shaper.toml"))?;
        let mut pool = Pool::new(config.vm.as_ref().context("a VM")?, dir.path(), &config.tenants)?;
        pool.prepare()?;
        pool.assign("later")?;
        for name in ["first", "later"] {
            assert!(fs::read(tenant_path(dir.path(), name))?.starts_with(b"PACERSHM"), "{name}");
        }
        Ok(())
    }
}
