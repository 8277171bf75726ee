//! Windows and macOS have no kernel driver. These types have no values, so the code for a client's two kinds of guest
//! core needs no conditions, and the compiler removes one kind.

use std::io;
use std::net::SocketAddr;
use std::path::Path;
use std::task::{Context, Poll};

use pacer_abi::{ClassOptions, ClientKey, Denial, Name, Nanos};
use pacer_core::TunnelInfo;

use crate::status::{Status, TunnelState};

pub(crate) enum Tunnel {}

impl Tunnel {
    pub(crate) fn dial(_: &Path, _: Option<(SocketAddr, ClientKey, Name)>) -> io::Result<Self> {
        Err(io::Error::new(io::ErrorKind::Unsupported, "the kernel driver needs Linux"))
    }

    pub(crate) fn set_lease_grid(&self, _: Nanos) -> io::Result<()> {
        match *self {}
    }

    pub(crate) fn class_options(&self) -> Option<ClassOptions> {
        match *self {}
    }

    pub(crate) fn denial(&self) -> Option<Denial> {
        match *self {}
    }

    pub(crate) fn connect(&self) -> io::Result<Flow> {
        match *self {}
    }

    pub(crate) fn state(&self) -> TunnelState {
        match *self {}
    }

    pub(crate) fn status(&self) -> io::Result<Status> {
        match *self {}
    }
}

pub(crate) enum Flow {}

impl Flow {
    pub(crate) fn poll_read(&self, _: &mut Context<'_>, _: &mut [u8]) -> Poll<io::Result<usize>> {
        match *self {}
    }

    pub(crate) fn poll_write(&self, _: &mut Context<'_>, _: &[u8]) -> Poll<io::Result<usize>> {
        match *self {}
    }

    pub(crate) fn shutdown(&self) -> io::Result<()> {
        match *self {}
    }

    pub(crate) fn abort(&self) {
        match *self {}
    }

    pub(crate) fn indicate(&self, _: Name) -> io::Result<()> {
        match *self {}
    }

    pub(crate) async fn delivered(&self) -> io::Result<()> {
        match *self {}
    }

    pub(crate) async fn failed(&self) -> io::Error {
        match *self {}
    }

    pub(crate) fn tunnel(&self) -> Option<TunnelInfo> {
        match *self {}
    }
}
