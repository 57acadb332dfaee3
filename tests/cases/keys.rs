//! Which requests get a key, and what the answers to a key mean.

use std::convert::Infallible;

use http::{Request, Response};
use tower::{Layer, service_fn};
use tower_http_idempotency::{IdempotencyLayer, MemoryStore};
use tower_http_retry::{Failure, IdempotencyKey, RetryLayer};

use crate::mock::*;

fn declared() -> RetryLayer {
    RetryLayer::builder().upstream_deduplicates(true).build()
}

#[tokio::test(start_paused = true)]
async fn a_write_without_a_body_gets_our_key_only_at_a_declared_upstream() {
    let only = |origin| {
        let builder = RetryLayer::builder();
        builder.origin_deduplicates(origin, secs(3600)).build()
    };
    for method in ["POST", "PATCH"] {
        let bare = || request(method);
        for (layer, request, has_key) in [
            (RetryLayer::new(), bare(), false),
            (only("http://other.test"), bare(), false),
            (only("http://api.test"), bare(), true),
            (declared(), bare(), true),
            (
                RetryLayer::new(),
                bare().header("idempotency-key", "k"),
                true,
            ),
            (
                RetryLayer::new(),
                bare().extension(IdempotencyKey::random()),
                true,
            ),
        ] {
            let mock = Mock::new([status(200)]);
            mock.send(&layer, request.empty()).await.unwrap();
            assert_eq!(mock.sent("idempotency-key") != [""], has_key, "{layer:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_server_that_shows_that_it_deduplicates_gives_grounds_to_a_key() {
    for reply in [
        status(500).header("stripe-should-retry", "true"),
        status(500).header("idempotency-problem", "commit-unconfirmed"),
        hinted(409, "1").header("idempotency-problem", "in-progress"),
    ] {
        for (request, attempts) in [(post(), 2), (request("POST").empty(), 1)] {
            let mock = Mock::new([reply.clone(), status(201)]);
            let answer = mock.send(&RetryLayer::new(), request).await;
            assert_eq!(mock.count(), attempts, "{reply:?}");
            assert!(report(&answer).may_have_applied());
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_handlers_own_conflict_is_not_a_request_that_is_still_running() {
    for (replies, attempts) in [
        (vec![status(409)], 1),
        (vec![hinted(409, "1").header("x-should-retry", "false")], 1),
        (vec![hinted(409, "1")], 2),
        (vec![status(504), status(409)], 3),
        (vec![status(429), status(409)], 2),
    ] {
        let mock = Mock::new([replies.clone(), vec![status(201)]].concat());
        mock.send(&declared(), post()).await.unwrap();
        assert_eq!(mock.count(), attempts, "{replies:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_reused_key_is_not_reported_as_not_applied() {
    for layer in [RetryLayer::new(), declared()] {
        let handler = service_fn(async |_| Ok::<_, Infallible>(Response::new(Body::default())));
        let server = IdempotencyLayer::single_tenant(MemoryStore::default()).layer(handler);
        let pay = |amount: &'static str| {
            let request = Request::post(URL).header("idempotency-key", "order-1");
            let request = request.body(Body::from(amount)).unwrap();
            layer.layer(server.clone()).oneshot(request)
        };
        assert_eq!(pay("12 EUR").await.unwrap().status(), 200);
        let ours = pay("13 EUR").await;
        assert_eq!(ours.as_ref().unwrap().status(), 422);

        let stripe = status(400).body(r#"{"error":{"type":"idempotency_error"}}"#);
        let stripes = Mock::new([stripe]).send(&layer, post()).await;
        for report in [report(&ours), report(&stripes)] {
            assert_eq!((report.attempts(), report.may_have_applied()), (1, true));
            assert_ne!(report.failure(), Some(Failure::Transient));
            assert!(!report.to_string().contains("not applied"), "{report}");
        }
    }
}
