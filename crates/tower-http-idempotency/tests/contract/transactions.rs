//! The rules of transactional mode that need no database.

use axum::Extension;
use http::StatusCode;
use tokio::time::Instant;
use tower_http_idempotency::{BoxStore, Commit, IdempotencyLayer};

use crate::faulty::{Faulty, Link};
use crate::support::{App, log};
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
