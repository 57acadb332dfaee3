//! What particular clients need, beyond the `http` types that they all share.

#[cfg(feature = "axum")]
mod axum;
mod connect;
pub(crate) mod grpc;
#[cfg(feature = "reqwest")]
mod reqwest;

#[cfg(feature = "reqwest")]
pub use self::reqwest::ReqwestService;
pub(crate) use connect::connect_time;
pub use connect::{ConnectFuture, ConnectTimer, ConnectTimerLayer, TimedConnection};

/// A response extension: the client beneath followed a redirect, so the first hop has run whatever
/// the last one says.
#[derive(Clone, Copy)]
pub(crate) struct Redirected;

/// Whether tower-http's `FollowRedirect` is part of `S`. What fails may then be a later hop.
///
/// Its errors bear no trace of a redirect, so only the type can tell.
pub(crate) fn hides_redirects<S>() -> bool {
    std::any::type_name::<S>().contains("::FollowRedirect<")
}
