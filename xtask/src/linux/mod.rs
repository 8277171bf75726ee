//! Linux virtual machines for tests: a kernel with Rust, a recent QEMU, and the means to boot the two.
//!
//! Both come from Debian's archive and stay in the cache. Nothing is installed, so none of this needs root.

mod backports;
pub(crate) mod initramfs;
pub(crate) mod kernel;
pub(crate) mod machine;
pub(crate) mod qemu;

use anyhow::Result;

use self::kernel::Kernel;
use self::qemu::Qemu;

/// `cargo xtask linux`: fills the cache, and says how to use what is in it.
pub(crate) fn run() -> Result<()> {
    let (qemu, kernel) = (Qemu::unpack()?, Kernel::build()?);
    println!("QEMU:    {}", qemu.program().display());
    println!("kernel:  {}", kernel.image().display());
    println!("build:   {}", kernel.build_dir().display());
    println!("modules: {:?} M=SOURCE MO=OUTPUT modules", kernel.make());
    Ok(())
}
