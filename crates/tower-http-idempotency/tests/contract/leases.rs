//! Handlers that are slow, panic or die.

use std::time::Duration;

use axum::Extension;
use axum::body::Body;
use futures_util::stream;
use tower_http_idempotency::NoEffect;

use crate::faulty::{Faulty, Link};
use crate::support::{App, post, request};
use crate::{layer, slow_at_first, wait};

/// A store in which a process has just claimed `k-41` and gone silent.
async fn after_a_death() -> Faulty {
    let store = Faulty::new();
    slow_at_first(store.layer(), 1e6).start(post("k-41"));
    wait(0.001).await;
    store.set(Link::Down);
    store
}

#[tokio::test(start_paused = true)]
async fn a_running_handler_keeps_its_key() {
    let layer = layer()
        .rerun_unknown(true)
        .retention(Duration::from_secs(5));
    let app = slow_at_first(layer, 600.0);
    let first = app.start(post("k"));
    for _ in 0..85 {
        wait(7.0).await;
        app.post("k").await.assert_problem(409, "in-progress");
    }
    let other = app.send(request("POST", "/", "k", "other")).await;
    other.assert_problem(422, "key-reused");
    first.await.unwrap().assert_fresh("run 1");
    app.post("k").await.assert_replay("run 1");
}

#[tokio::test(start_paused = true)]
async fn a_dead_process_leaves_an_unknown_outcome_after_its_lease() {
    let app = App::counting(after_a_death().await.neighbour());
    wait(29.9).await;
    app.post("k-41").await.assert_problem(409, "in-progress");
    for seconds in [0.099, 86_399.0] {
        wait(seconds).await;
        app.post("k-41")
            .await
            .assert_problem(500, "outcome-unknown");
    }
    assert_eq!(app.runs(), 0);
}

#[tokio::test(start_paused = true)]
async fn exactly_one_repeat_takes_over_if_opted_in() {
    let app = slow_at_first(after_a_death().await.neighbour().rerun_unknown(true), 1.0);
    wait(31.0).await;
    let other = app.send(request("POST", "/", "k-41", "other")).await;
    other.assert_problem(422, "key-reused");

    let mut statuses = Vec::new();
    for repeat in [(); 3].map(|()| app.start(post("k-41"))) {
        statuses.push(repeat.await.unwrap().status);
    }
    statuses.sort_unstable();
    assert_eq!(statuses, [200, 409, 409]);
    app.post("k-41").await.assert_replay("run 1");
}

#[tokio::test(start_paused = true)]
async fn a_takeover_without_effect_does_not_erase_the_first_run() {
    let store = after_a_death().await;
    wait(31.0).await;
    let layer = store.neighbour().rerun_unknown(true);
    let taker = App::new(layer, async |_, _| Extension(NoEffect));
    assert_eq!(taker.post("k-41").await.status, 200);

    let cautious = App::counting(store.neighbour());
    cautious
        .post("k-41")
        .await
        .assert_problem(500, "outcome-unknown");
}

#[tokio::test(start_paused = true)]
async fn a_lease_ends_at_its_maximum_and_its_owner_may_still_complete() {
    let within = |seconds| layer().max_lease(Duration::from_secs(seconds));
    for (layer, maximum) in [(layer(), 3600.0), (within(95), 95.0), (within(4), 4.0)] {
        let app = slow_at_first(layer, 5000.0);
        let first = app.start(post("k"));
        wait(maximum - 0.5).await;
        app.post("k").await.assert_problem(409, "in-progress");
        wait(1.0).await;
        app.post("k").await.assert_problem(500, "outcome-unknown");
        first.await.unwrap().assert_fresh("run 1");
        app.post("k").await.assert_replay("run 1");
    }
}

#[tokio::test(start_paused = true)]
async fn an_owner_that_was_taken_over_is_fenced() {
    let store = Faulty::new();
    let first = slow_at_first(store.layer(), 100.0).start(post("k"));
    wait(1.0).await;
    store.set(Link::Down);
    wait(34.0).await;
    let layer = store.neighbour().rerun_unknown(true);
    let taker = App::new(layer, async |_, _| {
        wait(100.0).await;
        "taken over"
    });
    let second = taker.start(post("k"));
    store.calls();
    store.set(Link::Up);

    first.await.unwrap().assert_fresh("run 1");
    assert_eq!(store.calls(), ["renew", "complete"]);
    second.await.unwrap();
    taker.post("k").await.assert_replay("taken over");
}

#[tokio::test(start_paused = true)]
async fn one_failed_renewal_does_not_lose_the_lease() {
    let store = Faulty::new();
    let app = slow_at_first(store.layer().lease(Duration::from_secs(9)), 100.0);
    app.start(post("k"));
    for (seconds, link) in [(2.0, Link::Down), (2.0, Link::Up), (6.0, Link::Up)] {
        wait(seconds).await;
        store.set(link);
    }
    assert_eq!(store.calls(), ["claim", "renew", "renew", "renew"]);
    app.post("k").await.assert_problem(409, "in-progress");
}

#[tokio::test]
async fn a_panic_anywhere_in_the_handler_leaves_an_unknown_outcome() {
    fn boom<T>() -> T {
        panic!("a bug in the handler")
    }
    let body = || Body::from_stream(stream::repeat_with(boom::<std::io::Result<String>>));
    for app in [
        App::new(layer(), |_, _| boom::<std::future::Ready<()>>()),
        App::new(layer(), async |_, _| boom::<()>()),
        App::new(layer(), move |_, _| async move { body() }),
    ] {
        app.post("k").await.assert_problem(500, "outcome-unknown");
        app.post("k").await.assert_problem(500, "outcome-unknown");
        assert_eq!(app.runs(), 1);
    }
}

#[tokio::test]
async fn a_panic_is_run_again_if_opted_in() {
    let app = App::new(layer().rerun_unknown(true), async |run, _| assert!(run > 1));
    app.post("k").await.assert_problem(500, "outcome-unknown");
    app.post("k").await.assert_fresh("");
    app.post("k").await.assert_replay("");
}

#[tokio::test(start_paused = true)]
async fn drain_waits_for_handlers_whose_clients_left_and_refuses_new_ones() {
    let layer = layer();
    let app = slow_at_first(layer.clone().require_key(true), 20.0);
    let start = tokio::time::Instant::now();
    let client = app.start(post("k"));
    wait(1.0).await;
    client.abort();

    layer.drain().await;
    assert_eq!(start.elapsed().as_secs(), 20);
    app.post("new").await.assert_problem(503, "shutting-down");
    assert_eq!(app.runs(), 1);
}
