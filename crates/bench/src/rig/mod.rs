//! What the `cost` and `wide` benchmarks share.

pub(crate) mod calls;
pub(crate) mod server;
pub(crate) mod table;
pub(crate) mod timing;
