//! Makes the payments through the retry layer.

use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, future, stream};
use http::{HeaderValue, Request, StatusCode};
use http_body_util::{BodyExt, Full};
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use tower::Layer;
use tower_http_retry::{Backoff, Report, RetryLayer};

pub(crate) const PAYMENTS: usize = 10_000;
const AT_ONCE: usize = 100;

/// What a call told its caller.
#[derive(Debug)]
pub(crate) enum Ending {
    Paid {
        receipt: String,
        replayed: bool,
    },
    NotApplied,
    /// Holds the reason, for a failed assertion.
    Unknown(String),
}

/// Whether two calls make this payment at the same moment.
pub(crate) fn races(payment: usize) -> bool {
    payment % 10 == 3
}

#[tokio::main(flavor = "current_thread")]
pub(crate) async fn pay_all(url: &str) -> Vec<(usize, Ending)> {
    // Patient enough to outlast any restart, even on a loaded machine.
    let layer = RetryLayer::builder()
        .upstream_deduplicates(true)
        .max_attempts(1000)
        .deadline(Duration::from_secs(180))
        .backoff(Backoff::exponential(
            Duration::from_millis(10),
            Duration::from_secs(1),
        ))
        // It would only make the test longer after each outage.
        .pacer(false)
        .buffer_response(1024)
        .build();
    let client = layer.layer(Client::builder(TokioExecutor::new()).build_http());

    let pay = async |payment: usize| {
        let request = Request::post(url).header("idempotency-key", format!("payment-{payment}"));
        let request = request
            .body(Full::<Bytes>::from(payment.to_string()))
            .unwrap();
        let ending = match client.clone().oneshot(request).await {
            Ok(response) if response.status() == StatusCode::CREATED => {
                let replayed = response.headers().contains_key("idempotent-replayed");
                let body = response.into_body().collect().await.unwrap().to_bytes();
                let receipt = String::from_utf8(body.into()).unwrap();
                Ending::Paid { receipt, replayed }
            }
            Ok(response) => {
                let report = response.extensions().get().expect("a failure's report");
                failed(report, response.headers().get("idempotency-problem"))
            }
            Err(error) => failed(error.report(), None),
        };
        (payment, ending)
    };
    let calls = |payment| std::iter::repeat_n(payment, if races(payment) { 2 } else { 1 });
    stream::iter(0..PAYMENTS)
        .map(|payment| future::join_all(calls(payment).map(&pay)))
        .buffer_unordered(AT_ONCE)
        .concat()
        .await
}

fn failed(report: &Report, problem: Option<&HeaderValue>) -> Ending {
    if report.may_have_applied() {
        Ending::Unknown(format!("{problem:?}, {report:?}"))
    } else {
        Ending::NotApplied
    }
}
