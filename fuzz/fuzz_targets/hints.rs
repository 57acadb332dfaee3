//! Hints, rate-limit fields and error bodies. The upstream gives one answer to every attempt.

#![no_main]

use std::{convert::Infallible, future::ready, sync::mpsc, time::Duration};

use bytes::Bytes;
use fuzz::{Input, plain_numbers};
use http::{HeaderMap, Method, Request, Response, StatusCode};
use http_body_util::{BodyExt, Full};
use tokio::time::Instant;
use tower::{Layer, service_fn};
use tower_http_retry::{Report, RetryLayer};

const STATUSES: &[u16] = &[
    429, 503, 200, 206, 304, 400, 402, 403, 404, 408, 409, 413, 421, 425, 500, 501, 502, 504, 509,
    520, 529, 999,
];
const MILLISECOND_HINTS: [&str; 3] = ["retry-after-ms", "x-ms-retry-after-ms", "x-amz-retry-after"];
/// Put beside the fuzzed values, which are seldom plain numbers of their own accord.
const PLAIN_HINTS: [Option<u32>; 6] = [None, None, Some(0), Some(7), Some(30), Some(9_000)];
/// The four that state a wait come first.
const NAMES: &[&str] = &[
    "retry-after",
    MILLISECOND_HINTS[0],
    MILLISECOND_HINTS[1],
    MILLISECOND_HINTS[2],
    "date",
    "content-type",
    "ratelimit",
    "ratelimit-remaining",
    "ratelimit-reset",
    "x-ratelimit-remaining",
    "x-ratelimit-reset",
    "x-ratelimit-reset-after",
    "x-rate-limit-remaining",
    "x-rate-limit-reset",
    "x-ratelimit-remaining-tokens",
    "x-ratelimit-reset-tokens",
    "anthropic-ratelimit-requests-remaining",
    "anthropic-ratelimit-requests-reset",
    "x-should-retry",
    "idempotent-replayed",
    "x-amzn-errortype",
    "x-amzn-query-error",
    "x-envoy-overloaded",
    "x-envoy-ratelimited",
    "grpc-status",
    "grpc-retry-pushback-ms",
];
const GRPC: &str = "application/grpc";

libfuzzer_sys::fuzz_target!(|data: &[u8]| fuzz::run(case(Input(data))));

async fn case(mut input: Input<'_>) {
    let (method, content_type) = input.pick(&[
        (Method::GET, "text/plain"),
        (Method::POST, "application/json"),
        (Method::POST, GRPC),
    ]);
    let deadline = input.pick(&[2, 120, 7 * 86_400].map(Duration::from_secs));
    let status = StatusCode::from_u16(input.pick(STATUSES)).unwrap();
    let plain_hints = [(); 2].map(|()| (input.pick(&NAMES[..4]), input.pick(&PLAIN_HINTS)));
    let mut headers = input.headers(NAMES);
    for (name, hint) in plain_hints {
        if let Some(hint) = hint {
            headers.append(name, hint.into());
        }
    }
    let body = Bytes::copy_from_slice(input.0);

    let mut answer = Response::new(Full::new(body.clone()));
    *answer.status_mut() = status;
    *answer.headers_mut() = headers.clone();
    let (log, logged) = mpsc::channel();
    let upstream = service_fn(move |_: Request<()>| {
        log.send(Instant::now()).unwrap();
        ready(Ok::<_, Infallible>(answer.clone()))
    });
    let client = RetryLayer::builder()
        .deadline(deadline)
        .build()
        .layer(upstream);

    // The second call meets what the first has taught the pacer and the budget.
    for _ in 0..2 {
        let request = Request::builder()
            .method(&method)
            .uri("http://upstream.test/");
        let request = request.header("content-type", content_type).body(());
        let start = Instant::now();
        let result = client.clone().oneshot(request.unwrap()).await;
        let sent: Vec<_> = logged.try_iter().collect();
        let case =
            || format!("{method} {content_type}, {deadline:?}: {status} {headers:?} {body:?}");

        assert!(
            start.elapsed() <= deadline,
            "outlived its deadline: {}",
            case()
        );
        assert!(
            (1..=4).contains(&sent.len()),
            "{} attempts: {}",
            sent.len(),
            case()
        );
        for pair in sent.windows(2) {
            let wait = pair[1] - pair[0];
            assert!(
                wait >= least_wait(&headers),
                "back after {wait:?}: {}",
                case()
            );
        }

        let response = result.unwrap_or_else(|error| panic!("{error}: {}", case()));
        assert_eq!(response.status(), status, "{}", case());
        if content_type != GRPC && matches!(status.as_u16(), 500 | 502 | 504) {
            let report = response.extensions().get::<Report>().unwrap();
            assert!(report.may_have_applied(), "not applied: {}", case());
            let has_grounds = method == Method::GET || headers.contains_key("x-should-retry");
            assert!(
                has_grounds || sent.len() == 1,
                "repeated a POST: {}",
                case()
            );
        }
        if let Ok(received) = response.collect().await {
            assert_eq!(received.to_bytes(), body, "{}", case());
        }
    }
}

/// The wait that the plain numbers ask for, whatever else the response says.
fn least_wait(headers: &HeaderMap) -> Duration {
    let longest = |name| plain_numbers(headers, name).into_iter().max().unwrap_or(0);
    let millis = MILLISECOND_HINTS
        .map(longest)
        .into_iter()
        .max()
        .unwrap_or(0);
    // Beside a wait in milliseconds, `Retry-After` may be that wait rounded up.
    let rounding = MILLISECOND_HINTS
        .iter()
        .any(|name| headers.contains_key(*name));
    let seconds = longest("retry-after").saturating_sub(rounding.into());
    Duration::from_secs(seconds).max(Duration::from_millis(millis))
}
