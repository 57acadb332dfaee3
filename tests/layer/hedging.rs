//! Which calls get a second copy, and which answer wins.

use http::Request;
use tower::{Layer, limit::ConcurrencyLimit};
use tower_http_retry::{Hedge, Outcome, Repeatable, RetryBuilder, RetryLayer};

use crate::mock::*;

/// A layer that has learned that its origin answers in 20 ms.
async fn warmed(builder: RetryBuilder) -> RetryLayer {
    let layer = builder.hedge(Hedge::default()).build();
    let mock = Mock::new([status(200).after(millis(20))]);
    for _ in 0..200 {
        mock.send(&layer, get()).await.unwrap();
    }
    layer
}

fn slow(code: u16) -> Reply {
    status(code).after(secs(1))
}

#[tokio::test(start_paused = true)]
async fn the_first_good_answer_wins() {
    let layer = warmed(RetryLayer::builder()).await;
    let mock = Mock::new([slow(200), status(200).body("twin").after(millis(20))]);
    let answer = mock.send(&layer, get()).await;
    assert!(mock.elapsed() < millis(100));
    assert_eq!(report(&answer).history()[0].outcome, Outcome::Abandoned);
    assert_eq!(
        (report(&answer).attempts(), text(answer).await),
        (2, "twin".into())
    );
}

#[tokio::test(start_paused = true)]
async fn a_twin_that_fails_does_not_end_the_call() {
    for twin in [status(404), status(503), reset()] {
        let layer = warmed(RetryLayer::builder()).await;
        let mock = Mock::new([slow(204), twin]);
        assert_eq!(
            mock.send(&layer, request("DELETE").empty())
                .await
                .unwrap()
                .status(),
            204
        );
        assert_eq!(mock.count(), 2);
    }
}

#[tokio::test(start_paused = true)]
async fn a_hint_to_either_twin_holds_for_the_retry() {
    let layer = warmed(RetryLayer::builder()).await;
    let mock = Mock::new([slow(500), hinted(503, "9"), status(200)]);
    mock.send(&layer, get()).await.unwrap();
    assert!(mock.times()[2] >= mock.times()[1] + secs(9));
}

#[tokio::test(start_paused = true)]
async fn only_calls_that_are_harmless_to_repeat_are_hedged() {
    let keyed = RetryLayer::builder().upstream_deduplicates(true);
    let rows: [(RetryBuilder, Request<Body>, usize); 7] = [
        (RetryLayer::builder(), post(), 1),
        (
            RetryLayer::builder(),
            request("POST").extension(Repeatable::Yes).empty(),
            2,
        ),
        (
            RetryLayer::builder(),
            request("GET").extension(Repeatable::No).empty(),
            1,
        ),
        (
            RetryLayer::builder(),
            request("PUT").header("if-match", "*").empty(),
            1,
        ),
        (RetryLayer::builder().max_attempts(1), get(), 1),
        (keyed.clone(), post(), 1),
        (keyed, request("POST").extension(Repeatable::Yes).empty(), 1),
    ];
    for (row, (builder, request, attempts)) in rows.into_iter().enumerate() {
        let layer = warmed(builder).await;
        let mock = Mock::new([slow(200)]);
        mock.send(&layer, request).await.unwrap();
        assert_eq!(mock.count(), attempts, "row {row}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_hedge_does_not_queue_for_a_permit() {
    let layer = warmed(RetryLayer::builder()).await;
    let mock = Mock::new([slow(200)]);
    let client = layer.layer(ConcurrencyLimit::new(mock.clone(), 1));
    let (first, second) = tokio::join!(client.clone().oneshot(get()), client.oneshot(get()));
    assert!(first.is_ok() && second.is_ok());
    assert_eq!(mock.times(), [secs(0), secs(1)]);
}

#[tokio::test(start_paused = true)]
async fn a_404_to_a_read_wins_at_once() {
    let layer = warmed(RetryLayer::builder()).await;
    let mock = Mock::new([stall(), status(404)]);
    assert_eq!(mock.send(&layer, get()).await.unwrap().status(), 404);
    assert!(mock.elapsed() < millis(100));
}

#[tokio::test(start_paused = true)]
async fn a_twins_hint_reaches_the_report() {
    let layer = warmed(RetryLayer::builder()).await;
    let mock = Mock::new([reset().after(secs(1)), hinted(503, "5400")]);
    let wait = report(&mock.send(&layer, get()).await)
        .retry_after()
        .unwrap();
    assert!((secs(5399)..secs(5400)).contains(&wait));
}
