//! Signatures; the bodies follow in minutes. `now` is nanoseconds on any monotonic clock.
#![allow(unused, missing_docs)]
use crate::{Mac, Nic};
use core::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Gateways {
    pub v4: Option<Ipv4Addr>,
    pub v6: Option<Ipv6Addr>,
}
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum AddressError {
    #[error("taken")]
    Taken,
}
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SendError {
    #[error("full")]
    Full,
}
pub struct Link<T>(Option<T>);
impl<T: Copy + Eq> Link<T> {
    pub fn new(mac: Mac, gateways: Gateways) -> Self {
        Self(None)
    }
    /// Refuses a cell size that the card cannot carry to or from `address`.
    pub fn check_size(nic: &impl Nic, address: IpAddr, payload: usize) -> Result<(), SendError> {
        Ok(())
    }
    /// One address of each family per token.
    pub fn add_address(
        &mut self,
        address: IpAddr,
        prefix: u8,
        port: u16,
        token: T,
    ) -> Result<(), AddressError> {
        Ok(())
    }
    pub fn remove_address(&mut self, token: T) {}
    pub fn receive<'a>(&mut self, frame: &'a mut [u8], now: u64) -> Option<(T, SocketAddr, &'a mut [u8])> {
        None
    }
    pub fn stage_datagram(
        &mut self,
        nic: &mut impl Nic,
        token: T,
        to: SocketAddr,
        payload: &[u8],
        now: u64,
    ) -> Result<(), SendError> {
        Ok(())
    }
    /// Call every epoch, idle or not. Also keeps the card's multicast filter up to date. Returns the frames staged.
    pub fn stage_control(&mut self, nic: &mut impl Nic, now: u64, limit: usize) -> usize {
        0
    }
}
