//! `pacer audit`: acts as the observer. It trains a classifier on the sizes, counts and times of labelled
//! captures, and says whether that does better than chance.

mod capture;
mod classify;
pub mod command;
mod dataset;
mod features;
mod fetch;
mod frame;
mod report;
mod statistics;
mod tcpdump;
mod urls;

pub use report::{Audit, Verdict};
