//! Puts the call behind each client's interface.

#[cfg(feature = "axum")]
mod axum;
mod buffered;
mod connect;
#[cfg(feature = "reqwest-middleware")]
mod middleware;
#[cfg(feature = "reqwest")]
mod reqwest;
mod service;
#[cfg(feature = "tonic")]
mod tonic;

#[cfg(feature = "reqwest")]
pub use self::reqwest::ReqwestService;
pub use connect::{ConnectFuture, ConnectTimer, ConnectTimerLayer, TimedConnection};
pub use service::{ResponseFuture, Retry};
