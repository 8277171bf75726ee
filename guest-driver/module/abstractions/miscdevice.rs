// SPDX-License-Identifier: MIT OR Apache-2.0

//! A misc device whose files are streams.
//!
//! `kernel::miscdevice` lacks what one device of many needs: a name made at run time, a parent
//! and data of its own. Its files also lack `poll`, `O_NONBLOCK` and `stream_open`.

use core::{marker::PhantomData, ptr};

use kernel::{
    bindings,
    device::Device,
    error::{from_result, to_result},
    fs::{file::flags::O_NONBLOCK, File, LocalFile},
    iov::{IovIterDest, IovIterSource},
    module::{this_module, ModuleMetadata},
    prelude::*,
    str::CString,
    sync::poll::PollTable,
    types::{ForeignOwnable, Opaque},
};

/// The private data of an open file. `block` says that a call may wait.
pub(crate) trait StreamFile: Send + Sync + Sized + 'static {
    /// The module that an open file keeps loaded.
    type Owner: ModuleMetadata;
    /// What a [`Registration`] holds for `open`.
    type Data: Send + Sync;

    fn open(data: &Self::Data) -> Result<Pin<KBox<Self>>>;

    /// Called when the last reference to the file is gone, just before `self` is dropped.
    fn release(&self);

    fn read(&self, to: &mut IovIterDest<'_>, block: bool) -> Result<usize>;

    /// What it takes from `from` beyond the count that it returns is given back.
    fn write(&self, from: &mut IovIterSource<'_>, block: bool) -> Result<usize>;

    fn poll(&self, file: &File, table: &PollTable<'_>) -> u32;

    /// Also serves 32-bit processes, so arguments must have one layout in both.
    fn ioctl(&self, file: &File, command: u32, argument: usize) -> Result<isize>;
}

struct Entry<T: StreamFile> {
    misc: Opaque<bindings::miscdevice>,
    name: CString,
    data: T::Data,
}

/// A node in `/dev`. Files that are open outlive it.
///
/// # Invariants
///
/// The entry's `misc` is registered with the operations of `T`, and never moves out of its box.
pub(crate) struct Registration<T: StreamFile>(KBox<Entry<T>>);

// SAFETY: `misc_deregister` may be called from any task, and the data is `Send`.
unsafe impl<T: StreamFile> Send for Registration<T> {}

impl<T: StreamFile> Registration<T> {
    pub(crate) fn new(parent: &Device, name: CString, data: T::Data) -> Result<Self> {
        let misc = Opaque::uninit();
        let entry = KBox::new(Entry { misc, name, data }, GFP_KERNEL)?;
        let misc = bindings::miscdevice {
            minor: bindings::MISC_DYNAMIC_MINOR as c_int,
            name: entry.name.as_char_ptr(),
            fops: Operations::<T>::table(),
            // `Device` is a transparent wrapper of `struct device`.
            parent: ptr::from_ref(parent).cast_mut().cast(),
            ..pin_init::zeroed()
        };
        // SAFETY: Nobody else has the entry yet.
        unsafe { entry.misc.get().write(misc) };
        // SAFETY: The structure is initialised, and it and its name stay where they are until
        // `drop` has deregistered it. The device that this makes holds a reference to its parent.
        to_result(unsafe { bindings::misc_register(entry.misc.get()) })?;
        // INVARIANT: It has just been registered.
        Ok(Self(entry))
    }
}

impl<T: StreamFile> Drop for Registration<T> {
    fn drop(&mut self) {
        // SAFETY: It is registered, by the invariant. This also waits for any `open` under way.
        unsafe { bindings::misc_deregister(self.0.misc.get()) }
    }
}

/// The private data of `file`, if a [`Registration<T>`] opened it.
pub(crate) fn private_data<T: StreamFile>(file: &File) -> Option<&T> {
    // SAFETY: An open file's operations do not change.
    let ours = ptr::eq(unsafe { (*file.as_ptr()).f_op }, Operations::<T>::table());
    // SAFETY: It has the operations of `T`, and the borrow keeps it open.
    ours.then(|| unsafe { Operations::private(file.as_ptr()) })
}

struct Operations<T>(PhantomData<T>);

impl<T: StreamFile> Operations<T> {
    const TABLE: &'static bindings::file_operations = &bindings::file_operations {
        owner: this_module::<T::Owner>().as_ptr(),
        open: Some(Self::open),
        release: Some(Self::release),
        read_iter: Some(Self::read_iter),
        write_iter: Some(Self::write_iter),
        poll: Some(Self::poll),
        unlocked_ioctl: Some(Self::ioctl),
        #[cfg(CONFIG_COMPAT)]
        compat_ioctl: Some(Self::ioctl),
        ..pin_init::zeroed()
    };

    /// Each use of a constant may have an address of its own, so this is the only one.
    #[inline(never)]
    fn table() -> &'static bindings::file_operations {
        Self::TABLE
    }

    /// # Safety
    ///
    /// [`Self::open`] has succeeded on `file`, and [`Self::release`] is not called during `'a`.
    unsafe fn private<'a>(file: *mut bindings::file) -> &'a T {
        // SAFETY: By the contract the private data is such a box, which only `release` takes back.
        unsafe { Pin::<KBox<T>>::borrow((*file).private_data) }.get_ref()
    }

    /// The private data of a read or write, and whether the call may block.
    ///
    /// # Safety
    ///
    /// `kiocb` is a request that the VFS has passed to one of these operations, and is under way.
    unsafe fn transfer<'a>(kiocb: *mut bindings::kiocb) -> (&'a T, bool) {
        // SAFETY: By the contract the request is valid.
        let file = unsafe { (*kiocb).ki_filp };
        // SAFETY: The VFS keeps the file open during the request.
        let (private, file) = unsafe { (Self::private(file), LocalFile::from_raw_file(file)) };
        (private, file.flags() & O_NONBLOCK == 0)
    }

    /// # Safety
    ///
    /// Only the misc core calls this, for a [`Registration<T>`].
    unsafe extern "C" fn open(inode: *mut bindings::inode, file: *mut bindings::file) -> c_int {
        from_result(|| {
            // SAFETY: The misc core has put our `miscdevice` in the private data. It is the `misc`
            // of an `Entry`, which lives on because `misc_deregister` waits for the lock that is
            // held around this call.
            let entry = unsafe {
                &*kernel::container_of!((*file).private_data.cast::<Opaque<_>>(), Entry<T>, misc)
            };
            let private = T::open(&entry.data)?;
            // SAFETY: The file is being opened, so nobody else can see it.
            unsafe { (*file).private_data = private.into_foreign() };
            // SAFETY: As above. This cannot fail.
            Ok(unsafe { bindings::stream_open(inode, file) })
        })
    }

    /// # Safety
    ///
    /// Only the VFS calls this, once, when the last reference to a file of ours is gone.
    unsafe extern "C" fn release(_: *mut bindings::inode, file: *mut bindings::file) -> c_int {
        // SAFETY: `open` put it there, and no other operation can be under way or follow.
        unsafe { Pin::<KBox<T>>::from_foreign((*file).private_data) }.release();
        0
    }

    /// # Safety
    ///
    /// Only the VFS calls this, on an open file of ours.
    unsafe extern "C" fn read_iter(
        kiocb: *mut bindings::kiocb,
        to: *mut bindings::iov_iter,
    ) -> isize {
        // SAFETY: By the contract; for a read, the iterator is a destination that is ours alone.
        let ((private, block), to) = unsafe { (Self::transfer(kiocb), IovIterDest::from_raw(to)) };
        from_result(|| Ok(private.read(to, block)?.try_into()?))
    }

    /// # Safety
    ///
    /// Only the VFS calls this, on an open file of ours.
    unsafe extern "C" fn write_iter(
        kiocb: *mut bindings::kiocb,
        from: *mut bindings::iov_iter,
    ) -> isize {
        // SAFETY: By the contract; for a write, the iterator is a source that is ours alone.
        let ((private, block), from) =
            unsafe { (Self::transfer(kiocb), IovIterSource::from_raw(from)) };
        let before = from.len();
        let written = private.write(from, block);
        let taken = before.saturating_sub(from.len());
        // SAFETY: It goes back no further than `write` has advanced.
        unsafe { from.revert(taken.saturating_sub(written.unwrap_or(0))) };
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
        unsafe { Self::private(file).poll(File::from_raw_file(file), &PollTable::from_raw(table)) }
    }

    /// # Safety
    ///
    /// Only the VFS calls this, on an open file of ours.
    unsafe extern "C" fn ioctl(
        file: *mut bindings::file,
        command: c_uint,
        argument: c_ulong,
    ) -> c_long {
        // SAFETY: By the contract the file is valid for the call. A stream has no position to lock.
        let (private, file) = unsafe { (Self::private(file), File::from_raw_file(file)) };
        from_result(|| private.ioctl(file, command, argument))
    }
}
