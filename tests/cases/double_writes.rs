//! Answers that seem to allow the repeat of a write, and do not.

use fake_upstream::{FakeUpstream, Step};
use http::Request;
use tower::Layer;
use tower_http_retry::{Failure, RetryLayer};

use crate::{client, mock::*, quick};

/// The attempts and the failure of a call whose first answer is `reply`, and whose second succeeds.
async fn outcome(request: Request<Body>, reply: Reply) -> (usize, Option<Failure>) {
    let mock = Mock::new([reply, status(200)]);
    let answer = mock.send(&RetryLayer::new(), request).await;
    (mock.count(), report(&answer).failure())
}

const ONCE: (usize, Option<Failure>) = (1, Some(Failure::OutcomeUnknown));
const RETRIED: (usize, Option<Failure>) = (2, None);

#[tokio::test(start_paused = true)]
async fn no_hint_on_a_5xx_shows_that_a_post_did_not_run() {
    for code in [500, 501, 502, 503, 504, 505, 507, 521] {
        for (name, value) in [
            ("retry-after", "5"),
            ("retry-after-ms", "50"),
            ("x-amz-retry-after", "50"),
            ("x-should-retry", "true"),
            ("x-envoy-overloaded", "true"),
        ] {
            let reply = status(code).header(name, value);
            assert_eq!(outcome(post(), reply).await, ONCE, "{code} {name}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_rejection_does() {
    for reply in [
        hinted(429, "5"),
        status(529),
        status(503).body("<Error><Code>SlowDown</Code></Error>"),
        hinted(503, "1").header("idempotency-problem", "store-unavailable"),
    ] {
        assert_eq!(outcome(post(), reply.clone()).await, RETRIED, "{reply:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn x_should_retry_retries_what_has_grounds() {
    let reply = status(507).header("x-should-retry", "true");
    assert_eq!(outcome(get(), reply).await, RETRIED);
}

#[tokio::test]
async fn a_refused_stream_is_believed_only_on_request() {
    let trusting = fixed(millis(1)).trust_refused_stream(secs(600)).build();
    for (layer, arrivals, failure) in [(quick(), 1, ONCE.1), (trusting, 2, None)] {
        let upstream = FakeUpstream::start([Step::refuse_stream(), Step::ok()]);
        let request = Request::post(upstream.url("/")).body("12 EUR".to_owned());
        let answer = layer.layer(client(true)).oneshot(request.unwrap()).await;
        assert_eq!(report(&answer).failure(), failure);
        assert_eq!(upstream.ledger().arrivals().len(), arrivals);
    }
}

#[tokio::test(start_paused = true)]
async fn an_append_or_a_write_with_a_precondition_is_sent_once() {
    for (target, header, expected) in [
        ("/logs/day?comp=appendblock", None, ONCE),
        ("/logs/day?sv=1&Comp=Append%42lock", None, ONCE),
        ("/o/a?ifGenerationMatch=0", None, ONCE),
        ("/index/_create/1", None, ONCE),
        ("/v1/kv/a?cas=7", None, ONCE),
        ("/a", Some(("x-amz-write-offset-bytes", "9")), ONCE),
        ("/a", Some(("content-range", "bytes 0-3/9")), ONCE),
        ("/a?comp=block&blockid=YQ", None, RETRIED),
    ] {
        let mut request = Request::put(format!("http://api.test{target}"));
        if let Some((name, value)) = header {
            request = request.header(name, value);
        }
        let request = request.body("line".into()).unwrap();
        assert_eq!(outcome(request, status(500)).await, expected, "{target}");
    }
}

#[tokio::test(start_paused = true)]
async fn elasticsearch_may_throttle_after_some_batches() {
    // The second is longer than the part of a body that is read.
    for failures in [1, 9000] {
        let failures = vec![r#"{"status":429}"#; failures].join(",");
        let body = format!(r#"{{"updated":1000,"batches":2,"failures":[{failures}]}}"#);
        assert_eq!(outcome(post(), status(429).body(body)).await, ONCE);
    }
}
