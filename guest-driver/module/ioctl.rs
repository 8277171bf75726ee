// SPDX-License-Identifier: MIT OR Apache-2.0

//! The requests of `pacer_abi::ioctl`. Each copies its argument once, outside the device's mutex.

use kernel::{
    fs::{
        file::{flags, FileDescriptorReservation},
        File,
    },
    prelude::*,
    uaccess::{UserPtr, UserSlice},
};
use pacer_abi::{
    ioctl::{self as abi, flag, Dial, Request},
    Class, Key, Name, Policy, MAX_CLASSES, MAX_KEYS, VERSION,
};
use pacer_core::{report, Error as Failure, FlowId};

use crate::{
    descriptor::{Descriptor, Role},
    device::{Guest, State},
    errno::errno,
    glue,
};

/// Records of the trace that one request takes.
const TRACE_BATCH: usize = 1024;

fn user_slice(address: u64, len: usize) -> Result<UserSlice> {
    Ok(UserSlice::new(UserPtr::from_addr(address.try_into()?), len))
}

/// The argument of a request.
struct Argument(usize);

impl Argument {
    fn read<const N: usize>(&self, _: Request<N>) -> Result<[u64; N]> {
        user_slice(self.0 as u64, N * 8)?.reader().read()
    }

    fn write<const N: usize>(&self, _: Request<N>, words: &[u64; N]) -> Result {
        user_slice(self.0 as u64, N * 8)?.writer().write(words)
    }
}

/// Copies in an array of at most `max` items, and checks each into `items`.
fn read_array<R: kernel::transmute::FromBytes, T>(
    (address, count): (u64, u64),
    max: usize,
    check: impl Fn(R) -> Option<T>,
    items: &mut KVVec<T>,
) -> Result {
    let count = usize::try_from(count)
        .ok()
        .filter(|&count| count <= max)
        .ok_or(E2BIG)?;
    let mut reader = user_slice(address, count * size_of::<R>())?.reader();
    items.reserve(count, GFP_KERNEL)?;
    for _ in 0..count {
        items.push(check(reader.read()?).ok_or(EINVAL)?, GFP_KERNEL)?;
    }
    Ok(())
}

/// Keys on their way to the core, which are wiped however the request ends.
struct Keys(KVVec<Key>);

impl Drop for Keys {
    fn drop(&mut self) {
        self.0.iter_mut().for_each(Key::wipe);
    }
}

impl Descriptor {
    pub(crate) fn ioctl(&self, file: &File, command: u32, argument: usize) -> Result<isize> {
        let block = file.flags() & flags::O_NONBLOCK == 0;
        let argument = Argument(argument);
        let privileged = [
            abi::CONFIGURE.0,
            abi::DIAL.0,
            abi::NOTICE.0,
            abi::TRACE.0,
            abi::READ_TRACE.0,
            abi::POLICY.0,
            abi::REFUSALS.0,
        ];
        if privileged.contains(&command) && !glue::is_net_admin() {
            return Err(EPERM);
        }
        match command {
            c if c == abi::ACCEPT.0 => return self.accept(file, &argument, block),
            c if c == abi::CONNECT.0 => return self.connect(file, &argument),
            c if c == abi::READ_TRACE.0 => return self.read_trace(&argument),
            c if c == abi::INFO.0 => argument.write(abi::INFO, &self.device.inspect(info)?),
            c if c == abi::CONFIGURE.0 => self.configure(&argument),
            c if c == abi::POLICY.0 => self.policy(&argument),
            c if c == abi::REFUSALS.0 => self.refusals(&argument),
            c if c == abi::LISTEN.0 => self.take_role(listen),
            c if c == abi::DIAL.0 => self.dial(&argument),
            c if c == abi::LEASE_GRID.0 => self.lease_grid(&argument),
            c if c == abi::SHUTDOWN.0 => self.on_flow(false, Guest::shutdown),
            c if c == abi::DRAIN.0 => self.on_flow(block, |guest, flow| guest.delivered(flow)),
            c if c == abi::ABORT.0 => self.on_flow(false, |guest, flow| {
                guest.abort(flow);
                Ok(())
            }),
            c if c == abi::INDICATE.0 => {
                let class = Name::decode(argument.read(abi::INDICATE)?).ok_or(EINVAL)?;
                self.on_flow(false, |guest, flow| guest.indicate(flow, class))
            }
            c if c == abi::TUNNEL.0 => self.tunnel(&argument),
            c if c == abi::FAILURE.0 => self.failure(&argument),
            c if c == abi::COUNTERS.0 => self.counters(&argument),
            c if c == abi::NOTICE.0 => self.notice(&argument),
            c if c == abi::TRACE.0 => {
                let records = argument.read(abi::TRACE)?[0].try_into()?;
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
    fn configure(&self, argument: &Argument) -> Result {
        let [classes_at, class_count, keys_at, key_count] = argument.read(abi::CONFIGURE)?;
        let (mut classes, mut keys) = (KVVec::new(), Keys(KVVec::new()));
        read_array(
            (classes_at, class_count),
            MAX_CLASSES,
            Class::decode,
            &mut classes,
        )?;
        read_array(
            (keys_at, key_count),
            MAX_KEYS,
            |bytes| Some(Key(bytes)),
            &mut keys.0,
        )?;
        self.device
            .call(|state| state.guest.configure(&classes, &keys.0).map_err(errno))
    }

    #[inline(never)]
    fn policy(&self, argument: &Argument) -> Result {
        let policy = Policy::decode(argument.read(abi::POLICY)?).ok_or(EINVAL)?;
        self.device
            .call(|state| state.guest.set_policy(policy).map_err(errno))
    }

    #[inline(never)]
    fn refusals(&self, argument: &Argument) -> Result {
        let words = self
            .device
            .inspect(|state| state.guest.refusals().encode())?;
        argument.write(abi::REFUSALS, &words)
    }

    #[inline(never)]
    fn dial(&self, argument: &Argument) -> Result {
        let Dial { server, key, class } = Dial::decode(argument.read(abi::DIAL)?).ok_or(EINVAL)?;
        self.take_role(|state| {
            state
                .guest
                .dial(server, key, class)
                .map(Role::Tunnel)
                .map_err(errno)
        })
    }

    fn lease_grid(&self, argument: &Argument) -> Result {
        let (Some(Role::Tunnel(dial)), [period]) = (self.role(), argument.read(abi::LEASE_GRID)?)
        else {
            return Err(EINVAL);
        };
        self.device
            .call(|state| state.guest.set_lease_grid(dial, period).map_err(errno))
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
            guest.connect(dial, glue::now()).map_err(errno)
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
        let opened = glue::reopen(file, options & flags::O_NONBLOCK)?;
        let descriptor = glue::descriptor(&opened).ok_or(ENODEV)?;
        // The device may have been unbound, and its minor number given to another.
        if !kernel::sync::Arc::ptr_eq(&descriptor.device, &self.device) {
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
        argument.write(abi::TUNNEL, &info.ok_or(ENOTCONN)?.encode())
    }

    fn failure(&self, argument: &Argument) -> Result {
        let failure = self.device.inspect(|state| match self.role()? {
            Role::Flow(flow) => state.guest.failure(flow),
            Role::Tunnel(dial) => state.guest.dial_error(dial).map(Failure::Unreachable),
            Role::Listener => None,
        })?;
        argument.write(abi::FAILURE, &report::encode_failure(failure))
    }

    #[inline(never)]
    fn counters(&self, argument: &Argument) -> Result {
        let words = self.device.inspect(|State { guest, .. }| {
            let mut words =
                report::encode_counters(guest.traffic(), guest.counters(), &guest.ledger());
            report::encode_baseline(&mut words, guest.baseline());
            words
        })?;
        argument.write(abi::COUNTERS, &words)
    }

    #[inline(never)]
    fn notice(&self, argument: &Argument) -> Result {
        let notice = self
            .device
            .inspect(|state| state.notices.remove(0))?
            .map_err(|_| EAGAIN)?;
        argument.write(abi::NOTICE, &report::encode_notice(&notice))
    }

    fn read_trace(&self, argument: &Argument) -> Result<isize> {
        let [address, count] = argument.read(abi::READ_TRACE)?;
        let count = usize::try_from(count).map_or(TRACE_BATCH, |count| count.min(TRACE_BATCH));
        let mut records = KVVec::with_capacity(count, GFP_KERNEL)?;
        self.device.inspect(|state| {
            for record in core::iter::from_fn(|| state.guest.poll_trace()).take(count) {
                let _ = records.push_within_capacity(record.encode());
            }
        })?;
        let mut writer = user_slice(address, records.len() * size_of::<[u64; 4]>())?.writer();
        records.iter().try_for_each(|record| writer.write(record))?;
        Ok(records.len() as isize)
    }
}

fn info(state: &mut State) -> [u64; 4] {
    let flags = [
        (state.guest.is_attached(), flag::ATTACHED),
        (state.guest.is_configured(), flag::CONFIGURED),
        (state.write_back, flag::WRITE_BACK),
    ];
    let flags = flags
        .iter()
        .filter(|(set, _)| *set)
        .map(|(_, flag)| flag)
        .sum();
    let payload = state.guest.payload_size().unwrap_or(0);
    [VERSION.into(), flags, payload as u64, state.polls]
}

fn listen(state: &mut State) -> Result<Role> {
    if core::mem::replace(&mut state.listening, true) {
        return Err(EADDRINUSE);
    }
    Ok(Role::Listener)
}
