//! Inputs that are easy to get wrong, through the public API and with default settings.

mod connects;
mod double_writes;
mod downloads;
mod error_bodies;
mod keys;
#[expect(dead_code, reason = "the tests of the layer use the rest")]
#[path = "../layer/mock.rs"]
mod mock;
mod timeouts;
mod waits;

use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::TokioExecutor,
};
use tower_http_retry::RetryLayer;

/// The defaults, with next to no backoff, for tests on the real clock.
fn quick() -> RetryLayer {
    mock::fixed(mock::millis(1)).build()
}

fn client<B>(http2: bool) -> Client<HttpConnector, B>
where
    B: http_body::Body<Data: Send> + Send,
{
    Client::builder(TokioExecutor::new())
        .http2_only(http2)
        .build_http()
}
