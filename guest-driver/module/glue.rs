// SPDX-License-Identifier: MIT OR Apache-2.0

//! All that the driver needs from the kernel's C side, and all of its unsafe code.
//!
//! Each item stands in for an abstraction that Linux 7.3 lacks: a cached mapping of a BAR, a
//! thread that can be stopped, and a misc device with `poll` and a name of its own.

use core::{
    ffi::{c_int, c_uint, c_void},
    ops::Deref,
    ptr::{self, NonNull},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use kernel::{
    bindings,
    device::Core,
    error::{from_err_ptr, from_result, to_result},
    fs::{file::flags, File},
    io::resource,
    iov::{IovIterDest, IovIterSource},
    pci,
    prelude::*,
    str::CString,
    sync::{aref::ARef, poll::PollTable, Arc},
    time::{hrtimer::HrTimerExpires, Instant, Monotonic},
    types::{ForeignOwnable, Opaque},
};
use pacer_abi::{Nanos, MICROS};

use crate::{descriptor::Descriptor, device::Device};

/// The monotonic clock.
pub(crate) fn now() -> Nanos {
    HrTimerExpires::as_nanos(&Instant::<Monotonic>::now()).cast_unsigned()
}

/// Whether the caller has `CAP_NET_ADMIN` in the initial user namespace.
pub(crate) fn is_net_admin() -> bool {
    // SAFETY: `capable` has no precondition but a task context, which all of our code runs in.
    unsafe { bindings::capable(bindings::CAP_NET_ADMIN as c_int) }
}

/// ivshmem's shared memory, mapped cached. `pci::Bar` maps uncached and offers no atomics.
///
/// # Invariants
///
/// `words` is a page-aligned mapping of `len` words from `memremap`, which this value owns.
pub(crate) struct Region {
    words: NonNull<AtomicU64>,
    len: usize,
    _resource: resource::Region,
}

// SAFETY: The mapping belongs to no thread, and is only reached through atomics.
unsafe impl Send for Region {}

impl Region {
    /// ivshmem's BAR of shared memory.
    const BAR: u32 = 2;

    /// The caller must drop the region before the device is unbound, or it would map addresses
    /// that another device could be given. `UnbindGuard` does.
    pub(crate) fn map(pdev: &pci::Device<Core<'_>>) -> Result<Self> {
        let (start, size) = (
            pdev.resource_start(Self::BAR)?,
            pdev.resource_len(Self::BAR)?,
        );
        let bytes = usize::try_from(size)?;
        if bytes == 0 || !start.is_multiple_of(kernel::page::PAGE_SIZE as u64) {
            return Err(ENODEV);
        }
        // SAFETY: `iomem_resource` is a static that lives, and stays valid, for ever, and
        // `Resource` is a transparent wrapper of its type.
        let root = unsafe { &*(&raw const bindings::iomem_resource).cast::<resource::Resource>() };
        let name = c"pacer".to_cstring()?;
        let resource = root.request_region(start, size, name, resource::Flags::IORESOURCE_MEM);
        let resource = resource.ok_or(EBUSY)?;
        // SAFETY: The range is a BAR of the device being probed, and we have just claimed it.
        let words = unsafe { bindings::memremap(start, bytes, bindings::MEMREMAP_WB as usize) };
        // INVARIANT: `memremap` keeps the page alignment of `start`, and mapped `bytes` bytes.
        Ok(Self {
            words: NonNull::new(words.cast()).ok_or(ENOMEM)?,
            len: bytes / size_of::<AtomicU64>(),
            _resource: resource,
        })
    }

    /// Whether the mapping really is write-back. Where the firmware's MTRRs say otherwise, as they
    /// do below 4 GiB, `memremap` silently gives an uncached one.
    pub(crate) fn is_write_back(&self) -> bool {
        is_write_back(self.words.as_ptr().cast())
    }
}

fn is_write_back(address: *const c_void) -> bool {
    const UNCACHED: usize = 1 << bindings::_PAGE_BIT_PWT | 1 << bindings::_PAGE_BIT_PCD;
    let mut level: c_uint = 0;
    // SAFETY: `lookup_address` only walks the kernel's page tables, and `level` is writable.
    let entry = unsafe { bindings::lookup_address(address.addr(), &mut level) };
    // SAFETY: A non-null result points at the entry of a mapping that the caller keeps alive.
    !entry.is_null() && unsafe { entry.read_volatile() }.pte & UNCACHED == 0
}

impl Deref for Region {
    type Target = [AtomicU64];

    fn deref(&self) -> &[AtomicU64] {
        // SAFETY: By the invariant the memory is mapped and aligned for as long as `self` is
        // borrowed. Any bits are a valid `AtomicU64`, and atomics allow another writer.
        unsafe { core::slice::from_raw_parts(self.words.as_ptr(), self.len) }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: By the invariant we own the mapping, and no borrow of it is left.
        unsafe { bindings::memunmap(self.words.as_ptr().cast()) }
    }
}

/// The thread that polls a device. A work item would do, but it cannot be cancelled from Rust.
///
/// # Invariants
///
/// `task` runs [`Thread::run`] on `_device` until it is stopped, which only `drop` does.
pub(crate) struct Thread {
    task: NonNull<bindings::task_struct>,
    _device: Arc<Device>,
}

// SAFETY: `kthread_stop` may be called from any task.
unsafe impl Send for Thread {}

impl Thread {
    pub(crate) fn spawn(device: Arc<Device>) -> Result<Self> {
        let (data, name) = (
            Arc::as_ptr(&device).cast_mut().cast(),
            c"pacer".as_char_ptr(),
        );
        // SAFETY: `data` is a `Device` that outlives the thread, because `drop` stops the thread
        // before it lets go of the device. `name` is a format without arguments.
        let task = from_err_ptr(unsafe {
            bindings::kthread_create_on_node(Some(Self::run), data, bindings::NUMA_NO_NODE, name)
        })?;
        // A busy application must not delay retransmissions. The thread sleeps after every poll.
        // SAFETY: `task` is the thread just made, which has not started.
        unsafe { bindings::sched_set_fifo_low(task) };
        // SAFETY: As above.
        unsafe { bindings::wake_up_process(task) };
        // INVARIANT: `run` returns only once it is told to stop.
        Ok(Self {
            task: NonNull::new(task).ok_or(ENOMEM)?,
            _device: device,
        })
    }

    /// # Safety
    ///
    /// The caller is a kernel thread, and `device` points at a [`Device`] that outlives it.
    unsafe extern "C" fn run(device: *mut c_void) -> c_int {
        // SAFETY: By this function's contract.
        let device = unsafe { &*device.cast::<Device>() };
        // SAFETY: By this function's contract, we are a kernel thread.
        while !unsafe { bindings::kthread_should_stop() } {
            let micros = (device.poll() / MICROS) as usize;
            // SAFETY: We may sleep here. An idle sleep does not count toward the load.
            unsafe {
                bindings::usleep_range_state(micros, micros + micros / 8, bindings::TASK_IDLE)
            };
        }
        0
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        // SAFETY: By the invariant the thread has not exited, so its task is still there.
        unsafe { bindings::kthread_stop(self.task.as_ptr()) };
    }
}

/// The N of a `/dev/pacerN`, held until it is dropped.
struct DeviceNumber(u32);

/// A bit for each number in use.
static NUMBERS: AtomicU64 = AtomicU64::new(0);

impl DeviceNumber {
    fn take() -> Result<Self> {
        let lowest_free = |used: u64| Some(used | used.checked_add(1)?);
        let used = NUMBERS
            .fetch_update(Relaxed, Relaxed, lowest_free)
            .map_err(|_| ENOSPC)?;
        Ok(Self(used.trailing_ones()))
    }
}

impl Drop for DeviceNumber {
    fn drop(&mut self) {
        NUMBERS.fetch_and(!(1 << self.0), Relaxed);
    }
}

struct Entry {
    misc: Opaque<bindings::miscdevice>,
    device: Arc<Device>,
    name: CString,
    number: DeviceNumber,
}

/// A device's file in `/dev`.
///
/// # Invariants
///
/// The entry's `misc` is registered with [`OPERATIONS`], and never moves out of its box.
pub(crate) struct Node(KBox<Entry>);

// SAFETY: `misc_deregister` may be called from any task.
unsafe impl Send for Node {}

impl Node {
    pub(crate) fn register(parent: &kernel::device::Device, device: Arc<Device>) -> Result<Self> {
        let number = DeviceNumber::take()?;
        let name = CString::try_from_fmt(fmt!("pacer{}", number.0))?;
        let entry = Entry {
            misc: Opaque::uninit(),
            device,
            name,
            number,
        };
        let entry = KBox::new(entry, GFP_KERNEL)?;
        let misc = bindings::miscdevice {
            minor: bindings::MISC_DYNAMIC_MINOR as c_int,
            name: entry.name.as_char_ptr(),
            fops: &OPERATIONS.0,
            // `Device` is a transparent wrapper of `struct device`.
            parent: ptr::from_ref(parent).cast_mut().cast(),
            ..pin_init::zeroed()
        };
        // SAFETY: Nobody else has the entry yet.
        unsafe { entry.misc.get().write(misc) };
        // SAFETY: The structure is initialised, and it and its name stay where they are until
        // `drop` has deregistered it.
        to_result(unsafe { bindings::misc_register(entry.misc.get()) })?;
        // INVARIANT: It has just been registered.
        Ok(Self(entry))
    }

    pub(crate) fn number(&self) -> u32 {
        self.0.number.0
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        // SAFETY: It is registered, by the invariant. This also waits for any `open` under way.
        unsafe { bindings::misc_deregister(self.0.misc.get()) }
    }
}

/// Opens the device of `file` once more, as the same user and without a check of permissions.
pub(crate) fn reopen(file: &File, options: u32) -> Result<ARef<File>> {
    let options = (options | flags::O_RDWR) as c_int;
    // SAFETY: An open file's path is valid and does not change.
    let path = unsafe { &raw const (*file.as_ptr()).__bindgen_anon_1.f_path };
    // SAFETY: The borrow of `file` keeps its path and its credentials alive.
    let opened =
        from_err_ptr(unsafe { bindings::dentry_open(path, options, file.cred().as_ptr()) })?;
    // SAFETY: We own the one reference to the new file, so no `fdget_pos` is under way on it, and
    // `File` is a transparent wrapper of `struct file`.
    Ok(unsafe { ARef::from_raw(NonNull::new(opened.cast()).ok_or(ENODEV)?) })
}

/// The descriptor behind a file, if the file is one of ours.
pub(crate) fn descriptor(file: &File) -> Option<&Descriptor> {
    // SAFETY: An open file's operations do not change.
    let ours = ptr::eq(unsafe { (*file.as_ptr()).f_op }, &OPERATIONS.0);
    // SAFETY: It has our operations, and the borrow keeps it open.
    ours.then(|| unsafe { private(file.as_ptr()) })
}

type Private = Pin<KBox<Descriptor>>;

/// # Safety
///
/// [`open`] has succeeded on `file`, and [`release`] is not called during `'a`.
unsafe fn private<'a>(file: *mut bindings::file) -> &'a Descriptor {
    // SAFETY: By the contract the private data is a `Private`, which only `release` takes back.
    unsafe { Private::borrow((*file).private_data) }.get_ref()
}

/// The descriptor of a read or write, and whether the call may block.
///
/// # Safety
///
/// `kiocb` is a request that the VFS has passed to one of [`OPERATIONS`], and is under way.
unsafe fn descriptor_of<'a>(kiocb: *mut bindings::kiocb) -> (&'a Descriptor, bool) {
    // SAFETY: By the contract the request is valid.
    let file = unsafe { (*kiocb).ki_filp };
    // SAFETY: The VFS keeps the file open during the request.
    let (descriptor, file) = unsafe { (private(file), kernel::fs::LocalFile::from_raw_file(file)) };
    (descriptor, file.flags() & flags::O_NONBLOCK == 0)
}

struct Operations(bindings::file_operations);

// SAFETY: The table is never written.
unsafe impl Sync for Operations {}

/// Its `owner` keeps the module loaded while any descriptor is open.
static OPERATIONS: Operations = Operations(bindings::file_operations {
    owner: kernel::module::this_module::<crate::LocalModule>().as_ptr(),
    open: Some(open),
    release: Some(release),
    read_iter: Some(read_iter),
    write_iter: Some(write_iter),
    poll: Some(poll),
    unlocked_ioctl: Some(ioctl),
    // Arguments have the same layout in 32-bit processes.
    #[cfg(CONFIG_COMPAT)]
    compat_ioctl: Some(ioctl),
    ..pin_init::zeroed()
});

/// # Safety
///
/// Only the misc core calls this, for a [`Node`].
unsafe extern "C" fn open(inode: *mut bindings::inode, file: *mut bindings::file) -> c_int {
    from_result(|| {
        // SAFETY: The misc core has put our `miscdevice` in the private data. It is the `misc` of
        // an `Entry`, which lives on because `misc_deregister` waits for the lock that is held
        // around this call.
        let entry = unsafe {
            &*kernel::container_of!((*file).private_data.cast::<Opaque<_>>(), Entry, misc)
        };
        let descriptor = Descriptor::new(entry.device.clone())?;
        // SAFETY: The file is being opened, so nobody else can see it.
        unsafe { (*file).private_data = descriptor.into_foreign() };
        // SAFETY: As above. This cannot fail.
        Ok(unsafe { bindings::stream_open(inode, file) })
    })
}

/// # Safety
///
/// Only the VFS calls this, once, when the last reference to a file of ours is gone.
unsafe extern "C" fn release(_: *mut bindings::inode, file: *mut bindings::file) -> c_int {
    // SAFETY: `open` put it there, and no other operation can be under way or follow.
    let descriptor = unsafe { Private::from_foreign((*file).private_data) };
    // SAFETY: The current task is valid, and only it writes its own flags.
    let flags = unsafe { (*current!().as_ptr()).flags };
    descriptor.release(flags & bindings::PF_SIGNALED != 0);
    0
}

/// # Safety
///
/// Only the VFS calls this, on an open file of ours.
unsafe extern "C" fn read_iter(kiocb: *mut bindings::kiocb, to: *mut bindings::iov_iter) -> isize {
    // SAFETY: By the contract; for a read, the iterator is a destination that is ours alone.
    let ((descriptor, block), to) = unsafe { (descriptor_of(kiocb), IovIterDest::from_raw(to)) };
    from_result(|| Ok(descriptor.read(to, block)?.try_into()?))
}

/// # Safety
///
/// Only the VFS calls this, on an open file of ours.
unsafe extern "C" fn write_iter(
    kiocb: *mut bindings::kiocb,
    from: *mut bindings::iov_iter,
) -> isize {
    // SAFETY: By the contract; for a write, the iterator is a source that is ours alone.
    let ((descriptor, block), from) =
        unsafe { (descriptor_of(kiocb), IovIterSource::from_raw(from)) };
    let before = from.len();
    let written = descriptor.write(from, block);
    let unused = before - from.len() - written.unwrap_or(0);
    // SAFETY: It goes back over bytes that `write` took from the iterator and did not use.
    unsafe { from.revert(unused) };
    from_result(|| Ok(written?.try_into()?))
}

/// # Safety
///
/// Only the VFS calls this, on an open file of ours.
unsafe extern "C" fn poll(
    file: *mut bindings::file,
    table: *mut bindings::poll_table,
) -> bindings::__poll_t {
    // SAFETY: By the contract both are valid for the call. A stream has no position to lock.
    unsafe { private(file).poll(File::from_raw_file(file), &PollTable::from_raw(table)) }
}

/// # Safety
///
/// Only the VFS calls this, on an open file of ours.
unsafe extern "C" fn ioctl(file: *mut bindings::file, command: c_uint, argument: usize) -> isize {
    // SAFETY: By the contract the file is valid for the call. A stream has no position to lock.
    let (descriptor, file) = unsafe { (private(file), File::from_raw_file(file)) };
    from_result(|| descriptor.ioctl(file, command, argument))
}

#[kernel::macros::kunit_tests(pacer_glue)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_distinct_and_the_lowest_free_is_reused() -> Result {
        let (first, second) = (DeviceNumber::take()?, DeviceNumber::take()?);
        let lowest = first.0;
        assert!(lowest < second.0);
        drop(first);
        assert_eq!(DeviceNumber::take()?.0, lowest);
        Ok(())
    }

    #[test]
    fn ordinary_memory_is_write_back_and_unmapped_memory_is_not() -> Result {
        let word = KBox::new(0u64, GFP_KERNEL)?;
        assert!(is_write_back(ptr::from_ref(&*word).cast()));
        assert!(!is_write_back(ptr::null()));
        Ok(())
    }

    #[test]
    fn the_clock_counts_nanoseconds() {
        let before = now();
        kernel::time::delay::fsleep(kernel::time::Delta::from_millis(1));
        assert!(now() - before >= 1000 * MICROS);
    }
}
