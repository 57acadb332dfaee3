//! The first stage: fix a call's time limits, give it a key, and keep its head for repeats.

mod deadline;
mod fields;
mod key;
mod limits;
mod snapshot;

pub use deadline::Deadline;
pub use key::IdempotencyKey;
pub(crate) use key::KeySettings;
pub(crate) use limits::Limits;
pub(crate) use snapshot::Snapshot;
