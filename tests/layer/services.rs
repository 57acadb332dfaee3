//! Services that are made from one layer share no queue, and no state for a relative URI.

use futures_util::future::join_all;
use http::{Request, Response};
use tokio::time::sleep;
use tower::{BoxError, Layer, limit::ConcurrencyLimit, service_fn};
use tower_http_retry::{Deadline, RetryLayer, StopReason};

use crate::mock::*;

#[tokio::test(start_paused = true)]
async fn a_stalled_service_does_not_fill_anothers_queue() {
    let layer = RetryLayer::new();
    let stalled = layer.layer(ConcurrencyLimit::new(Mock::new([stall()]), 1));
    let _stuck: Vec<_> = (0..1100)
        .map(|_| tokio::spawn(stalled.clone().oneshot(get())))
        .collect();
    sleep(secs(1)).await;

    let mock = Mock::new([status(200).after(secs(1))]);
    let healthy = layer.layer(ConcurrencyLimit::new(mock.clone(), 1));
    let answers = join_all((0..3).map(|_| healthy.clone().oneshot(get()))).await;
    assert!(answers.iter().all(Result::is_ok));
    assert_eq!((mock.elapsed(), layer.counters().queued), (secs(3), 1024));
}

#[tokio::test(start_paused = true)]
async fn a_dead_service_does_not_delay_anothers_retry() {
    let layer = fixed(millis(100)).build();
    let relative = || Request::get("/api/v1/pods").empty();
    let dead = layer.layer(Mock::new([refused()]));
    let _failing: Vec<_> = (0..500)
        .map(|_| tokio::spawn(dead.clone().oneshot(relative())))
        .collect();
    sleep(secs(3)).await;

    let mock = Mock::new([status(503), status(200)]);
    assert_eq!(mock.send(&layer, relative()).await.unwrap().status(), 200);
    assert_eq!(mock.elapsed(), millis(100));
}

#[tokio::test(start_paused = true)]
async fn a_response_whose_retry_never_got_a_permit_keeps_its_extensions() {
    let inner = service_fn(async |request: Request<Body>| {
        if request.method() == "POST" {
            std::future::pending::<()>().await;
        }
        let response = Response::builder().status(503).extension("the peer");
        Ok::<_, BoxError>(response.body(Body::default())?)
    });
    let client = fixed(secs(2))
        .build()
        .layer(ConcurrencyLimit::new(inner, 1));
    let limited = request("GET").extension(Deadline::after(secs(5))).empty();
    let call = tokio::spawn(client.clone().oneshot(limited));
    sleep(secs(1)).await;
    let _hog = tokio::spawn(client.oneshot(post()));
    let answer = call.await.unwrap();
    assert_eq!(report(&answer).stop_reason(), StopReason::Deadline);
    assert_eq!(answer.unwrap().extensions().get(), Some(&"the peer"));
}
