//! Request and response bodies through the layer: over real sockets where the wire matters, and on
//! the paused clock where time does.

mod downloads;
mod factory;
#[cfg(unix)]
mod nginx;
mod properties;
mod replay_limits;
mod responses;
mod stalls;
mod streams;
mod support;
mod uploads;
