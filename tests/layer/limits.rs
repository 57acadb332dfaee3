//! Each limit, tried just past its value.

use futures_util::{FutureExt, StreamExt, stream::FuturesUnordered};
use http::{HeaderMap, HeaderName, HeaderValue};
use tower::{Layer, limit::ConcurrencyLimit};
use tower_http_retry::{RetryLayer, StopReason};

use crate::mock::*;

#[test]
fn a_setting_that_makes_no_sense_is_named() {
    let error = RetryLayer::builder()
        .max_attempts(0)
        .try_build()
        .unwrap_err();
    assert!(error.to_string().contains("`max_attempts`"));
    for origin in [
        "",
        "api.test",
        "https://",
        "https://api.test/v1",
        "https://api.test?a=b",
    ] {
        let error = RetryLayer::builder()
            .origin_deduplicates(origin, secs(1))
            .try_build()
            .unwrap_err();
        assert!(
            error.to_string().contains("`origin_deduplicates`"),
            "{origin}"
        );
    }
}

#[test]
#[should_panic(expected = "`max_attempts` must be at least 1")]
fn build_panics_with_the_same_message() {
    RetryLayer::builder().max_attempts(0).build();
}

/// Starts `calls` calls that all get `reply`, and counts those that are told the layer is full.
async fn turned_away(calls: usize, reply: Reply) -> usize {
    let layer = RetryLayer::builder().retry_budget(false).build();
    let client = layer.layer(tower::service_fn(move |_| reply.clone().send()));
    let mut calls: Vec<_> = (0..calls)
        .map(|_| Box::pin(client.clone().oneshot(get())))
        .collect();
    let ended = calls.iter_mut().filter_map(|call| call.now_or_never());
    let full = ended
        .inspect(|answer| assert_eq!(report(answer).stop_reason(), StopReason::LayerFull))
        .count();
    drop(calls);
    assert_eq!(
        (layer.counters().waiting, layer.counters().held_bytes),
        (0, 0)
    );
    full
}

#[tokio::test(start_paused = true)]
async fn past_the_cap_on_waiting_calls_a_call_gets_its_response_at_once() {
    assert_eq!(turned_away(65_536 + 3, hinted(503, "5")).await, 3);
}

#[tokio::test(start_paused = true)]
async fn past_the_cap_on_held_bytes_a_call_gets_its_response_at_once() {
    let reply = hinted(503, "5").body(vec![b'x'; 64 << 10]);
    assert_eq!(turned_away(4096 + 3, reply).await, 3);
}

#[tokio::test(start_paused = true)]
async fn past_the_default_queue_calls_wait_outside_and_all_get_through() {
    let layer = RetryLayer::new();
    let client = layer.layer(ConcurrencyLimit::new(
        Mock::new([status(200).after(secs(1))]),
        1,
    ));
    let mut calls: FuturesUnordered<_> = (0..1100).map(|_| client.clone().oneshot(get())).collect();
    assert!(
        tokio::time::timeout(millis(500), calls.next())
            .await
            .is_err()
    );
    assert_eq!(
        (layer.counters().calls, layer.counters().queued),
        (1025, 1024)
    );
    assert!(calls.all(async |answer| answer.is_ok()).await);
}

#[tokio::test(start_paused = true)]
async fn a_full_header_map_goes_out_as_it_is_and_is_not_repeated() {
    let mut headers = HeaderMap::new();
    let name = |i| HeaderName::try_from(format!("x-{i}")).unwrap();
    let count = (0..)
        .take_while(|i| headers.try_insert(name(*i), HeaderValue::from(1)).is_ok())
        .count();
    let mut request = post();
    *request.headers_mut() = headers;

    let layer = RetryLayer::builder()
        .upstream_deduplicates(true)
        .deadline(secs(9));
    let layer = layer.deadline_header("x-left".parse().unwrap()).build();
    let mock = Mock::new([refused(), reset()]);
    let answer = mock.send(&layer, request).await;
    assert_eq!(report(&answer).stop_reason(), StopReason::NotRepeatable);
    assert!(
        mock.arrivals()
            .iter()
            .all(|arrival| arrival.head.headers.len() == count)
    );
}
