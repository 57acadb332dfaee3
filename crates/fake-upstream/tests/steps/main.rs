//! Every step, as a real client sees it, on HTTP/1 and on HTTP/2.

/// Runs each `async fn(Protocol)` once for each protocol, failing where it would hang.
macro_rules! on_both_protocols {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            use crate::client::{Protocol, promptly};

            #[tokio::test]
            async fn http1() {
                promptly(super::$test(Protocol::Http1)).await;
            }

            // On one thread: hyper fails a request whose connection ends on another while it is
            // still being queued, even if the response has come.
            #[tokio::test]
            async fn http2() {
                promptly(super::$test(Protocol::Http2)).await;
            }
        }
    )*};
}

mod answers;
mod client;
mod faults;
mod port;
mod scripts;
