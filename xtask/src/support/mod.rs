//! Parts that the tasks share. Whatever starts a process, a thread or a namespace ends it when dropped.

pub(crate) mod admin;
pub(crate) mod audit;
pub(crate) mod cache;
pub(crate) mod capture;
pub(crate) mod chromium;
pub(crate) mod curl;
mod delay;
pub(crate) mod http;
pub(crate) mod iperf;
pub(crate) mod netns;
pub(crate) mod nginx;
pub(crate) mod pacer;
pub(crate) mod process;
pub(crate) mod provider;
pub(crate) mod recipe;
pub(crate) mod relay;
pub(crate) mod rig;
pub(crate) mod scratch;
pub(crate) mod shape;
pub(crate) mod stats;
pub(crate) mod system;
pub(crate) mod tcp;
mod tcpdump;
pub(crate) mod tools;
pub(crate) mod transfer;
pub(crate) mod wire;
pub(crate) mod workspace;
