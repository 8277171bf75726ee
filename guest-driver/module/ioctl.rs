// SPDX-License-Identifier: MIT OR Apache-2.0

//! The ioctls of `pacer_abi::uapi`. Each copies its argument once, outside the device's mutex.

use core::net::SocketAddr;

use kernel::{
    fs::{
        file::{flags, FileDescriptorReservation},
        File,
    },
    ioctl::{_IO, _IOR, _IOW},
    prelude::*,
    sync::Arc,
    uaccess::{UserPtr, UserSlice, UserSliceReader, UserSliceWriter},
};
use pacer_abi::{
    ioctl::Dial,
    uapi::{self, In, Ioctl, Out, Plain, IOC_TYPE},
    ClientKey, Key, Limit, Name, ServerKey, MAX_CLASSES, MAX_KEYS, MAX_REVOCATIONS,
    MAX_SERVER_KEYS, VERSION,
};
use pacer_core::{report, Configuration, Error as Failure, FlowId};

use crate::{
    abstractions::{
        file::reopen,
        miscdevice::private_data,
        task::{capable, Capability},
    },
    descriptor::{Descriptor, Role},
    device::{now, Guest, State},
    errno::errno,
};

// `pacer_abi` cannot use the kernel's macros, so check that it encodes as they do.
const _: () = {
    assert!(uapi::IOC_INFO.number() == _IOR::<uapi::Info>(IOC_TYPE, 1));
    assert!(uapi::IOC_CONFIGURE.number() == _IOW::<uapi::Configuration>(IOC_TYPE, 2));
    assert!(uapi::IOC_LISTEN.number() == _IO(IOC_TYPE, 3));
};

/// The ioctls that need `CAP_NET_ADMIN`.
const PRIVILEGED: [u32; 11] = [
    uapi::IOC_CONFIGURE.number(),
    uapi::IOC_CONFIGURE_FULL.number(),
    uapi::IOC_DIAL.number(),
    uapi::IOC_DIAL_CREDENTIAL.number(),
    uapi::IOC_CLIENTS.number(),
    uapi::IOC_NOTICE.number(),
    uapi::IOC_NOTICE_FULL.number(),
    uapi::IOC_TRACE.number(),
    uapi::IOC_READ_TRACE.number(),
    uapi::IOC_POLICY.number(),
    uapi::IOC_REFUSALS.number(),
];

/// Records of the trace that one request takes.
const TRACE_BATCH: usize = 1024;
/// The size of the largest argument that is copied at once.
const MAX_ARGUMENT: usize = size_of::<uapi::Counters>();

/// An array of `count` values of `T` in user memory.
fn user_array<T: Plain>(address: u64, count: usize) -> Result<UserSlice> {
    let len = count.checked_mul(size_of::<T>()).ok_or(E2BIG)?;
    Ok(UserSlice::new(UserPtr::from_addr(address.try_into()?), len))
}

fn copy_in<T: Plain>(reader: &mut UserSliceReader) -> Result<T> {
    const { assert!(size_of::<T>() <= MAX_ARGUMENT) };
    let bytes = &mut [0; MAX_ARGUMENT][..size_of::<T>()];
    reader.read_slice(bytes)?;
    Ok(T::read(&mut bytes.iter().copied()))
}

fn copy_out<T: Plain>(writer: &mut UserSliceWriter, value: &T) -> Result {
    const { assert!(size_of::<T>() <= MAX_ARGUMENT) };
    let bytes = &mut [0; MAX_ARGUMENT][..size_of::<T>()];
    value.write(&mut bytes.iter_mut());
    writer.write_slice(bytes)
}

/// The argument of an ioctl.
struct Argument(usize);

impl Argument {
    #[inline(never)]
    fn read<T: Plain>(&self, _: Ioctl<In, T>) -> Result<T> {
        copy_in(&mut user_array::<T>(self.0 as u64, 1)?.reader())
    }

    #[inline(never)]
    fn write<T: Plain>(&self, _: Ioctl<Out, T>, value: &T) -> Result {
        copy_out(&mut user_array::<T>(self.0 as u64, 1)?.writer(), value)
    }
}

/// Copies in an array of at most `max` items, and checks each into `items`.
#[inline(never)]
fn read_array<R: Plain, T>(
    (address, count): (u64, u64),
    max: usize,
    check: impl Fn(&R) -> Option<T>,
    items: &mut KVVec<T>,
) -> Result {
    let count = usize::try_from(count)
        .ok()
        .filter(|&count| count <= max)
        .ok_or(E2BIG)?;
    let mut reader = user_array::<R>(address, count)?.reader();
    items.reserve(count, GFP_KERNEL)?;
    for _ in 0..count {
        items.push(check(&copy_in(&mut reader)?).ok_or(EINVAL)?, GFP_KERNEL)?;
    }
    Ok(())
}

/// Copies out an array, and returns its length.
fn write_array<T: Plain>(address: u64, items: &[T]) -> Result<isize> {
    let mut writer = user_array::<T>(address, items.len())?.writer();
    items
        .iter()
        .try_for_each(|item| copy_out(&mut writer, item))?;
    Ok(items.len() as isize)
}

/// Keys on their way to the core, which are wiped however the request ends.
struct Keys {
    shared: KVVec<Key>,
    server: KVVec<ServerKey>,
}

impl Drop for Keys {
    fn drop(&mut self) {
        self.shared.iter_mut().for_each(Key::wipe);
        self.server.iter_mut().for_each(|key| key.secret.wipe());
    }
}

impl Descriptor {
    pub(crate) fn dispatch(&self, file: &File, command: u32, argument: usize) -> Result<isize> {
        let block = file.flags() & flags::O_NONBLOCK == 0;
        let (command, argument) = (uapi::from_legacy(command), Argument(argument));
        if PRIVILEGED.contains(&command) && !capable(current!(), Capability::NET_ADMIN) {
            return Err(EPERM);
        }
        match command {
            c if c == uapi::IOC_ACCEPT.number() => return self.accept(file, &argument, block),
            c if c == uapi::IOC_CONNECT.number() => return self.connect(file, &argument),
            c if c == uapi::IOC_READ_TRACE.number() => return self.read_trace(&argument),
            c if c == uapi::IOC_CLIENTS.number() => return self.clients(&argument),
            c if c == uapi::IOC_INFO.number() => {
                argument.write(uapi::IOC_INFO, &self.device.inspect(info)?)
            }
            c if c == uapi::IOC_CONFIGURE.number() => {
                let base = argument.read(uapi::IOC_CONFIGURE)?;
                self.configure(&uapi::FullConfiguration {
                    base,
                    ..Plain::ZERO
                })
            }
            c if c == uapi::IOC_CONFIGURE_FULL.number() => {
                self.configure(&argument.read(uapi::IOC_CONFIGURE_FULL)?)
            }
            c if c == uapi::IOC_POLICY.number() => self.policy(&argument),
            c if c == uapi::IOC_REFUSALS.number() => self.refusals(&argument),
            c if c == uapi::IOC_LISTEN.number() => self.take_role(listen),
            c if c == uapi::IOC_DIAL.number() => self.dial_with_key(&argument),
            c if c == uapi::IOC_DIAL_CREDENTIAL.number() => self.dial_with_credential(&argument),
            c if c == uapi::IOC_HOLDER.number() => self.holder(&argument),
            c if c == uapi::IOC_LEASE_GRID.number() => self.lease_grid(&argument),
            c if c == uapi::IOC_SHUTDOWN.number() => self.on_flow(false, Guest::shutdown),
            c if c == uapi::IOC_DRAIN.number() => {
                self.on_flow(block, |guest, flow| guest.delivered(flow))
            }
            c if c == uapi::IOC_ABORT.number() => self.on_flow(false, |guest, flow| {
                guest.abort(flow);
                Ok(())
            }),
            c if c == uapi::IOC_INDICATE.number() => {
                let class = argument.read(uapi::IOC_INDICATE)?.check().ok_or(EINVAL)?;
                self.on_flow(false, |guest, flow| guest.indicate(flow, class))
            }
            c if c == uapi::IOC_TUNNEL.number() => self.tunnel(&argument),
            c if c == uapi::IOC_CLASS_OPTIONS.number() => self.class_options(&argument),
            c if c == uapi::IOC_FAILURE.number() => self.failure(&argument),
            c if c == uapi::IOC_COUNTERS.number() => self.counters(&argument),
            c if c == uapi::IOC_NOTICE.number() => {
                argument.write(uapi::IOC_NOTICE, &self.notice()?.base)
            }
            c if c == uapi::IOC_NOTICE_FULL.number() => {
                argument.write(uapi::IOC_NOTICE_FULL, &self.notice()?)
            }
            c if c == uapi::IOC_TRACE.number() => {
                let records = argument.read(uapi::IOC_TRACE)?.try_into()?;
                self.device
                    .inspect(|state| state.guest.start_trace(records))?
                    .map_err(errno)
            }
            _ => Err(ENOTTY),
        }?;
        Ok(0)
    }

    fn on_flow(
        &self,
        block: bool,
        act: impl Fn(&mut Guest, FlowId) -> Result<(), Failure>,
    ) -> Result {
        let flow = self.flow()?;
        self.device.wait(Some(flow), block, |state| {
            act(&mut state.guest, flow).map_err(errno)
        })
    }

    /// Gives a role to a descriptor that has none.
    fn take_role(&self, make: impl Fn(&mut State) -> Result<Role>) -> Result {
        self.device.call(|state| {
            if self.role().is_some() {
                return Err(EISCONN);
            }
            self.role.populate(make(state)?);
            Ok(())
        })
    }

    #[inline(never)]
    fn configure(&self, full: &uapi::FullConfiguration) -> Result {
        let (mut classes, mut options, mut revocations) =
            (KVVec::new(), KVVec::new(), KVVec::new());
        let mut keys = Keys {
            shared: KVVec::new(),
            server: KVVec::new(),
        };
        let arrays = &full.base;
        read_array(
            (arrays.classes, arrays.class_count),
            MAX_CLASSES,
            uapi::Class::check,
            &mut classes,
        )?;
        if full.options != 0 {
            read_array(
                (full.options, arrays.class_count),
                MAX_CLASSES,
                uapi::ClassOptions::check,
                &mut options,
            )?;
        }
        read_array(
            (arrays.keys, arrays.key_count),
            MAX_KEYS,
            |key: &uapi::Key| Some(Key(key.bytes)),
            &mut keys.shared,
        )?;
        read_array(
            (full.server_keys, full.server_key_count),
            MAX_SERVER_KEYS,
            uapi::ServerKey::check,
            &mut keys.server,
        )?;
        read_array(
            (full.revocations, full.revocation_count),
            MAX_REVOCATIONS,
            uapi::Revocation::check,
            &mut revocations,
        )?;
        let configuration = Configuration {
            classes: &classes,
            options: &options,
            keys: &keys.shared,
            server_keys: &keys.server,
            revocations: &revocations,
        };
        self.device
            .call(|state| state.guest.configure_with(&configuration).map_err(errno))
    }

    #[inline(never)]
    fn policy(&self, argument: &Argument) -> Result {
        let policy = argument.read(uapi::IOC_POLICY)?.check().ok_or(EINVAL)?;
        self.device
            .call(|state| state.guest.set_policy(policy).map_err(errno))
    }

    #[inline(never)]
    fn refusals(&self, argument: &Argument) -> Result {
        // The whole argument would take too much of the stack.
        let mut writer = user_array::<uapi::Refusals>(argument.0 as u64, 1)?.writer();
        for code in 0..size_of::<uapi::Refusals>() / size_of::<uapi::Refusal>() {
            let entry = self.device.inspect(|state| {
                Limit::from_code(code as u64).map_or(uapi::Refusal::ZERO, |limit| {
                    state.guest.refusals().get(limit).into()
                })
            })?;
            copy_out(&mut writer, &entry)?;
        }
        Ok(())
    }

    fn holder(&self, argument: &Argument) -> Result {
        let flow = self.flow()?;
        let holder = self.device.inspect(|state| state.guest.holder(flow))?;
        argument.write(uapi::IOC_HOLDER, &Some(holder.ok_or(ENOTCONN)?).into())
    }

    #[inline(never)]
    fn clients(&self, argument: &Argument) -> Result<isize> {
        let room = argument.read(uapi::IOC_CLIENTS)?;
        let count = room.count.min(uapi::MAX_LISTED).try_into()?;
        let mut clients = KVVec::with_capacity(count, GFP_KERNEL)?;
        self.device.inspect(|state| {
            for (tunnel, holder) in state.guest.clients().take(count) {
                let client = uapi::Client {
                    tunnel: tunnel.into(),
                    holder: Some(holder).into(),
                };
                let _ = clients.push_within_capacity(client);
            }
        })?;
        write_array(room.records, &clients)
    }

    #[inline(never)]
    fn dial_with_key(&self, argument: &Argument) -> Result {
        let Dial { server, key, class } = argument.read(uapi::IOC_DIAL)?.check().ok_or(EINVAL)?;
        self.dial(server, key.into(), class)
    }

    #[inline(never)]
    fn dial_with_credential(&self, argument: &Argument) -> Result {
        let dial = argument.read(uapi::IOC_DIAL_CREDENTIAL)?;
        let (server, class) = dial
            .server
            .check()
            .zip(dial.class_name.check())
            .ok_or(EINVAL)?;
        self.dial(server, dial.credential.check().ok_or(EINVAL)?.into(), class)
    }

    fn dial(&self, server: SocketAddr, key: ClientKey, class: Name) -> Result {
        self.take_role(|state| {
            state
                .guest
                .dial(server, key, class)
                .map(Role::Tunnel)
                .map_err(errno)
        })
    }

    fn lease_grid(&self, argument: &Argument) -> Result {
        let (Some(Role::Tunnel(dial)), period) =
            (self.role(), argument.read(uapi::IOC_LEASE_GRID)?)
        else {
            return Err(EINVAL);
        };
        self.device
            .call(|state| state.guest.set_lease_grid(dial, period).map_err(errno))
    }

    #[inline(never)]
    fn class_options(&self, argument: &Argument) -> Result {
        let Some(Role::Tunnel(dial)) = self.role() else {
            return Err(EINVAL);
        };
        let options = self
            .device
            .inspect(|state| state.guest.class_options(dial))?;
        argument.write(uapi::IOC_CLASS_OPTIONS, &options.ok_or(ENOTCONN)?.into())
    }

    fn accept(&self, file: &File, argument: &Argument, block: bool) -> Result<isize> {
        let Some(Role::Listener) = self.role() else {
            return Err(EINVAL);
        };
        self.new_flow(file, argument, block, |guest| guest.accept().ok_or(EAGAIN))
    }

    fn connect(&self, file: &File, argument: &Argument) -> Result<isize> {
        let Some(Role::Tunnel(dial)) = self.role() else {
            return Err(EINVAL);
        };
        self.new_flow(file, argument, false, |guest| {
            guest.connect(dial, now()).map_err(errno)
        })
    }

    /// Gives a flow a descriptor. All that can fail comes before the flow is taken.
    fn new_flow(
        &self,
        file: &File,
        argument: &Argument,
        block: bool,
        take: impl Fn(&mut Guest) -> Result<FlowId>,
    ) -> Result<isize> {
        let options = u32::try_from(argument.0)?;
        if options & !(flags::O_NONBLOCK | flags::O_CLOEXEC) != 0 {
            return Err(EINVAL);
        }
        let reservation = FileDescriptorReservation::get_unused_fd_flags(options)?;
        let opened = reopen(file, flags::O_RDWR | options & flags::O_NONBLOCK)?;
        let descriptor = private_data::<Self>(&opened).ok_or(ENODEV)?;
        // The device may have been unbound, and its minor number given to another.
        if !Arc::ptr_eq(&descriptor.device, &self.device) {
            return Err(ENODEV);
        }
        self.device.wait(None, block, |state| {
            descriptor
                .role
                .populate(Role::Flow(take(&mut state.guest)?));
            Ok(())
        })?;
        let number = reservation.reserved_fd();
        reservation.fd_install(opened);
        Ok(number as isize)
    }

    #[inline(never)]
    fn tunnel(&self, argument: &Argument) -> Result {
        let info = self.device.inspect(|state| match self.role()? {
            Role::Flow(flow) => state.guest.flow_info(flow),
            Role::Tunnel(dial) => state.guest.tunnel(dial),
            Role::Listener => None,
        })?;
        argument.write(uapi::IOC_TUNNEL, &info.ok_or(ENOTCONN)?.into())
    }

    fn failure(&self, argument: &Argument) -> Result {
        let failure = self
            .device
            .inspect(|State { guest, .. }| match self.role() {
                Some(Role::Flow(flow)) => report::failure_to_uapi(guest.failure(flow)),
                Some(Role::Tunnel(dial)) => {
                    report::dial_failure_to_uapi(guest.dial_error(dial), guest.denial(dial))
                }
                Some(Role::Listener) | None => Plain::ZERO,
            })?;
        argument.write(uapi::IOC_FAILURE, &failure)
    }

    #[inline(never)]
    fn counters(&self, argument: &Argument) -> Result {
        let counters = self.device.inspect(|State { guest, .. }| {
            let (ledger, baseline) = (guest.ledger(), guest.baseline());
            report::counters_to_uapi(guest.traffic(), guest.counters(), &ledger, baseline)
        })?;
        argument.write(uapi::IOC_COUNTERS, &counters)
    }

    #[inline(never)]
    fn notice(&self) -> Result<uapi::FullNotice> {
        let (notice, holder) = self
            .device
            .inspect(|state| state.notices.remove(0))?
            .map_err(|_| EAGAIN)?;
        Ok(uapi::FullNotice {
            base: report::notice_to_uapi(&notice),
            holder: holder.into(),
        })
    }

    fn read_trace(&self, argument: &Argument) -> Result<isize> {
        let uapi::Records {
            records: address,
            count,
        } = argument.read(uapi::IOC_READ_TRACE)?;
        let count = usize::try_from(count).map_or(TRACE_BATCH, |count| count.min(TRACE_BATCH));
        let mut records = KVVec::with_capacity(count, GFP_KERNEL)?;
        self.device.inspect(|state| {
            for record in core::iter::from_fn(|| state.guest.poll_trace()).take(count) {
                let _ = records.push_within_capacity(uapi::Record::from_words(record.encode()));
            }
        })?;
        write_array(address, &records)
    }
}

fn info(state: &mut State) -> uapi::Info {
    let flags = [
        (state.guest.is_attached(), uapi::ATTACHED),
        (state.guest.is_configured(), uapi::CONFIGURED),
        (state.write_back, uapi::WRITE_BACK),
        (state.guest.has_old_shaper(), uapi::OLD_SHAPER),
    ];
    let flags = flags
        .iter()
        .filter(|(set, _)| *set)
        .map(|(_, flag)| flag)
        .sum();
    let payload = state.guest.payload_size().unwrap_or(0);
    uapi::Info {
        abi_version: VERSION.into(),
        flags,
        payload: payload as u64,
        polls: state.polls,
    }
}

fn listen(state: &mut State) -> Result<Role> {
    if core::mem::replace(&mut state.listening, true) {
        return Err(EADDRINUSE);
    }
    Ok(Role::Listener)
}
