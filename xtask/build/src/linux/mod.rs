//! What the Linux virtual machines of the tests need: a kernel with Rust, a stock kernel, and a recent QEMU.
//!
//! All come from Debian's archive and stay in the cache. Only [`debian_host`] needs root.

mod backports;
pub mod debian_host;
pub mod kernel;
pub mod qemu;
pub mod stock;

use anyhow::Result;

use self::kernel::Kernel;
use self::qemu::Qemu;
use self::stock::StockKernel;

/// `cargo xtask linux`: fills the cache, and says how to use what is in it.
pub fn run() -> Result<()> {
    let (qemu, kernel) = (Qemu::unpack()?, Kernel::build()?);
    println!("QEMU:    {}", qemu.program().display());
    println!("kernel:  {}", kernel.image().display());
    println!("stock:   {}", StockKernel::unpack()?.image().display());
    println!("build:   {}", kernel.build_dir().display());
    println!("modules: {:?} M=SOURCE MO=OUTPUT modules", kernel.make());
    Ok(())
}
