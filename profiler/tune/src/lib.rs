//! From a running site to fitted, tried and audited classes: `pacer tune`.
//!
//! | Step | Modules |
//! | --- | --- |
//! | List the site's URLs, and fetch each from the back end | `input`, `site`, `references` |
//! | Work out what a browser asks for on each page, and when | `page_load` |
//! | Fit a lease to those loads, or cluster the files and fit their times | `steady` with `replay`, or `exchange` |
//! | Keep what the user has changed since the last run | `folder` |
//! | Fetch every URL through a private tunnel, and audit some | `tunnel`, `tap`, `trial`, `browser` |
//! | Take those steps in order | `run` |
//! | Say what is hidden, and at what cost | `report` |

mod browser;
pub mod command;
mod edits;
mod exchange;
mod folder;
mod http;
mod input;
mod page_load;
mod parallel;
mod references;
mod replay;
mod report;
mod run;
mod site;
mod steady;
mod tap;
mod trial;
mod tunnel;
