//! The rules of transactional mode that need no database.

use std::io;

use axum::Extension;
use axum::body::Body;
use bytes::Bytes;
use futures_util::stream;
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use http_body::Frame;
use http_body_util::StreamBody;
use tokio::time::Instant;
use tower_http_idempotency::{BoxStore, Commit, IdempotencyLayer};

use crate::faulty::{Faulty, Link};
use crate::support::{App, log, post};
use crate::{layer, slow_at_first};

fn transactional() -> Faulty<true> {
    Faulty::default()
}

#[tokio::test]
async fn only_a_status_below_400_or_a_marked_response_commits() {
    log();
    for (status, marked, commits, should_retry) in [
        (200, false, true, None),
        (303, false, true, None),
        (400, false, false, None),
        (409, false, false, Some("false")),
        (500, false, false, None),
        (503, false, false, None),
        (600, false, false, None),
        (402, true, true, Some("false")),
        (500, true, true, Some("false")),
    ] {
        // Boxed, since a store that is chosen at run time must stay transactional.
        let layer = IdempotencyLayer::single_tenant(BoxStore::new(transactional()));
        let app = App::new(layer, move |_, _| async move {
            let mark = marked.then_some(Extension(Commit));
            (StatusCode::from_u16(status).unwrap(), mark, "answer")
        });
        let first = app.post("k").await;
        first.assert_fresh("answer");
        assert_eq!(
            (first.status, first.header("x-should-retry")),
            (status, should_retry)
        );
        assert_eq!(app.post("k").await.replayed(), commits, "{status}");
    }
    assert!(log().contains("rolling back the transaction of a failed handler status=409"));
}

#[tokio::test(start_paused = true)]
async fn a_marked_failure_is_not_sent_unless_it_was_committed() {
    let store = transactional();
    let app = App::new(store.layer(), move |_, _| {
        store.set(Link::Down);
        async { (StatusCode::PAYMENT_REQUIRED, Extension(Commit)) }
    });
    app.post("k")
        .await
        .assert_problem(500, "commit-unconfirmed");
}

#[tokio::test(start_paused = true)]
async fn only_a_transactional_handler_has_a_time_limit() {
    let (app, start) = (slow_at_first(transactional().layer(), 31.0), Instant::now());
    app.post("k")
        .await
        .assert_problem(500, "transaction-timeout");
    assert_eq!(start.elapsed().as_secs(), 30);
    app.post("k").await.assert_fresh("run 2");

    slow_at_first(layer(), 31.0)
        .post("k")
        .await
        .assert_fresh("run 1");
}

/// A 200 that has a message, and then this.
fn ending_in(last: io::Result<Frame<Bytes>>) -> Body {
    let frames = [Ok(Frame::data("message".into())), last];
    Body::new(StreamBody::new(stream::iter(frames)))
}

fn grpc_status(status: &'static str) -> HeaderMap {
    let name = HeaderName::from_static("grpc-status");
    HeaderMap::from_iter([(name, HeaderValue::from_static(status))])
}

#[tokio::test]
async fn a_failed_grpc_call_commits_only_if_it_is_marked() {
    for (status, marked, commits) in [
        ("0", false, true),
        ("13", false, false),
        ("junk", false, false),
        ("9", true, true),
    ] {
        for in_head in [true, false] {
            let app = App::new(transactional().layer(), move |_, _| async move {
                let (mark, fields) = (marked.then_some(Extension(Commit)), grpc_status(status));
                match in_head {
                    true => (mark, fields, Body::empty()),
                    false => (
                        mark,
                        HeaderMap::new(),
                        ending_in(Ok(Frame::trailers(fields))),
                    ),
                }
            });
            let first = app.post("k").await;
            let fields = first.trailers.unwrap_or(first.headers);
            assert_eq!(fields["grpc-status"], status);
            assert_eq!(app.post("k").await.replayed(), commits, "{status}");
        }
    }
}

#[tokio::test]
async fn a_body_that_fails_or_hides_its_grpc_status_commits_only_if_it_is_marked() {
    for (content_type, limit, marked, commits) in [
        ("text/plain", 100, false, false),
        ("text/plain", 100, true, true),
        ("text/plain", 1, false, true),
        ("application/grpc", 1, false, false),
        ("application/grpc+proto", 1, false, false),
        ("application/grpc", 1, true, true),
    ] {
        let layer = transactional().layer().max_response_bytes(limit);
        let app = App::new(layer, move |_, _| async move {
            let body = ending_in(Err(io::Error::other("cut")));
            let mark = marked.then_some(Extension(Commit));
            (mark, [("content-type", content_type)], body)
        });
        let status = app.respond(post("k")).await.status();
        assert_eq!(status, if commits { 200 } else { 500 });
        let repeat = app.post("k").await;
        match commits {
            true => repeat.assert_problem(500, "response-not-stored"),
            false => repeat.assert_problem(500, "commit-unconfirmed"),
        }
        assert_eq!(app.runs(), if commits { 1 } else { 2 });
    }
}
