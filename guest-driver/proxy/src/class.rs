//! What both HTTP and holding need to know of a class.

use pacer_abi::{Class, Exchange, Schedule};

/// The schedule of a class that is not steady.
pub(crate) fn exchange(class: &Class) -> Option<&Exchange> {
    match &class.schedule {
        Schedule::Exchange(exchange) => Some(exchange),
        Schedule::Steady(_) => None,
    }
}
