//! How much of a stream is recorded.

use std::future::pending;

use futures_util::stream;
use http::Request;
use http_body_util::BodyExt;
use tower::Layer;
use tower_http_retry::{Policy, RetryBuilder, RetryLayer};

use crate::support::*;

fn upload(mibs: usize, states_length: bool) -> Request<Boxed> {
    let chunk = pattern(MIB);
    let mut request = put(
        "/",
        streamed(stream::iter((0..mibs).map(move |_| data(chunk.clone())))),
    );
    if states_length {
        request
            .headers_mut()
            .insert("content-length", (mibs * MIB).into());
    }
    request
}

async fn is_repeated(layer: RetryLayer, request: Request<Boxed>) -> bool {
    let inner = mock(async |number, request: Request<Boxed>| {
        let len = request.collect().await?.to_bytes().len();
        assert_eq!(len % MIB, 0);
        respond(if number == 1 { 429 } else { 200 }, String::new())
    });
    layer.layer(inner).oneshot(request).await.unwrap().status() == 200
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_states_its_length_is_recorded_further() {
    let rows: [(fn() -> RetryBuilder, _, _, _); 9] = [
        (quick, 1, false, true),
        (quick, 2, false, false),
        (quick, 32, true, true),
        (quick, 33, true, false),
        (RetryLayer::proxy, 1, true, true),
        (RetryLayer::proxy, 2, true, false),
        (|| quick().replay_limit(3 * MIB), 3, false, true),
        (|| quick().replay_limit(3 * MIB), 4, true, false),
        (
            || quick().policy(Policy::new().replay_limit(40 * MIB)),
            40,
            true,
            true,
        ),
    ];
    for (layer, mibs, states_length, expected) in rows {
        let was_repeated = is_repeated(layer().build(), upload(mibs, states_length)).await;
        assert_eq!(was_repeated, expected, "{mibs} MiB, {states_length}");
    }
}

/// Starts uploads whose server reads one chunk, and then nothing.
async fn start_stalled(layer: &RetryLayer, count: usize, mibs: usize) {
    let inner = mock(async |_, mut request: Request<Boxed>| {
        request.frame().await;
        pending::<()>().await;
        respond(200, String::new())
    });
    for _ in 0..count {
        tokio::spawn(layer.layer(inner.clone()).oneshot(upload(mibs, true)));
    }
    tokio::time::sleep(SECOND).await;
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_states_too_much_is_not_recorded_at_all() {
    let layer = quick().build();
    start_stalled(&layer, 1, 33).await;
    assert_eq!(layer.counters().held_bytes, 0);
}

#[tokio::test(start_paused = true)]
async fn large_recordings_leave_room_for_other_retries() {
    let layer = quick().build();
    start_stalled(&layer, 20, 32).await;
    assert_eq!(layer.counters().held_bytes, 256 * MIB);
    assert!(is_repeated(layer.clone(), upload(1, true)).await);
    assert!(!is_repeated(layer, upload(2, true)).await);
}

#[tokio::test(start_paused = true)]
async fn recordings_leave_room_for_failed_responses() {
    let layer = quick().build();
    start_stalled(&layer, 300, 1).await;
    let inner =
        mock(async |number, _| respond(if number == 1 { 503 } else { 200 }, "busy".to_owned()));
    assert_eq!(
        layer.layer(inner).oneshot(get("/")).await.unwrap().status(),
        200
    );
}
