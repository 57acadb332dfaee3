//! Readiness, permits and cancellation, one poll at a time where that matters.

use std::{
    sync::Arc,
    task::{Context, Poll},
};

use futures_util::future::join_all;
use http::{Request, Response};
use tokio::{sync::Semaphore, time::sleep};
use tokio_test::{assert_pending, assert_ready, assert_ready_ok, task};
use tower::{BoxError, Layer, Service, ServiceBuilder, ServiceExt, limit::ConcurrencyLimit};
use tower_http_retry::{Deadline, ErrorKind, Retry, RetryLayer, StopReason};
use tower_test::mock::{self, Spawn};

use crate::mock::*;

type Stepped = Spawn<Retry<mock::Mock<Request<Body>, Response<Body>>>>;

fn stepped(layer: &RetryLayer) -> (Stepped, mock::Handle<Request<Body>, Response<Body>>) {
    mock::spawn_layer(layer.clone())
}

fn limited(layer: &RetryLayer, mock: &Mock) -> Retry<ConcurrencyLimit<Mock>> {
    layer.layer(ConcurrencyLimit::new(mock.clone(), 1))
}

#[tokio::test(start_paused = true)]
async fn a_retry_waits_for_a_fresh_poll_ready() {
    let (mut client, mut upstream) = stepped(&fixed(secs(1)).build());
    upstream.allow(1);
    assert_ready_ok!(client.poll_ready());
    let mut call = task::spawn(client.call(get()));
    upstream
        .next_request()
        .await
        .unwrap()
        .1
        .send_response(status(503).send().await.unwrap());
    assert_pending!(call.poll());

    sleep(secs(2)).await;
    assert!(call.is_woken());
    assert_pending!(call.poll());
    assert_pending!(upstream.poll_request());

    upstream.allow(1);
    assert!(call.is_woken());
    assert_pending!(call.poll());
    upstream
        .next_request()
        .await
        .unwrap()
        .1
        .send_response(Response::default());
    assert_eq!(report(&assert_ready!(call.poll())).attempts(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_busy_service_admits_max_queued_calls_and_then_pushes_back() {
    let layer = RetryLayer::builder().max_queued(2).build();
    let (mut client, mut upstream) = stepped(&layer);
    upstream.allow(0);
    let mut calls = Vec::new();
    for _ in 0..2 {
        assert_ready_ok!(client.poll_ready());
        assert_ready_ok!(client.poll_ready());
        calls.push(task::spawn(client.call(get())));
    }
    assert_pending!(client.poll_ready());
    assert_eq!(layer.counters().queued, 2);

    calls.pop();
    assert!(client.is_woken(), "a dropped call frees its place");
    assert_ready_ok!(client.poll_ready());
    calls.push(task::spawn(client.call(get())));
    assert_pending!(client.poll_ready());

    upstream.allow(1);
    assert_pending!(calls[0].poll());
    assert_eq!(layer.counters().queued, 1, "the first send frees a place");
}

#[tokio::test(start_paused = true)]
async fn max_queued_zero_is_strict_backpressure() {
    let (mut client, mut upstream) = stepped(&RetryLayer::builder().max_queued(0).build());
    upstream.allow(0);
    assert_pending!(client.poll_ready());
    upstream.allow(1);
    assert!(client.is_woken());
    assert_ready_ok!(client.poll_ready());
}

#[tokio::test(start_paused = true)]
async fn a_failed_poll_ready_is_an_error_with_nothing_sent() {
    let (mut client, mut upstream) = stepped(&RetryLayer::new());
    upstream.send_error("closed");
    let error = assert_ready!(client.poll_ready()).unwrap_err();
    assert_eq!(
        (error.report().attempts(), error.report().stop_reason()),
        (0, StopReason::NotSendable)
    );
}

#[tokio::test(start_paused = true)]
async fn a_poll_ready_that_fails_before_a_retry_returns_the_last_response() {
    let (mut client, mut upstream) = stepped(&RetryLayer::new());
    assert_ready_ok!(client.poll_ready());
    let call = client.call(get());
    let busy = status(503).body("busy").send().await.unwrap();
    upstream.next_request().await.unwrap().1.send_response(busy);
    upstream.send_error("closed");
    let answer = call.await;
    assert_eq!(report(&answer).stop_reason(), StopReason::NotSendable);
    assert_eq!(text(answer).await, "busy");
}

#[tokio::test(start_paused = true)]
async fn a_waiting_call_holds_no_permit() {
    let mock = Mock::new([hinted(429, "10"), status(200)]);
    let client = limited(&RetryLayer::new(), &mock);
    let waiting = tokio::spawn(client.clone().oneshot(get()));
    sleep(secs(1)).await;
    client.oneshot(get()).await.unwrap();
    assert_eq!(mock.elapsed(), secs(1));
    assert_eq!(waiting.await.unwrap().unwrap().status(), 200);
}

#[tokio::test(start_paused = true)]
async fn a_finished_future_that_is_kept_holds_no_permit() {
    let mock = Mock::new([status(200)]);
    let mut client = limited(&RetryLayer::new(), &mock);
    let mut kept = Box::pin(client.ready().await.unwrap().call(get()));
    kept.as_mut().await.unwrap();
    client
        .oneshot(request("GET").extension(Deadline::after(secs(1))).empty())
        .await
        .unwrap();
}

#[tokio::test(start_paused = true)]
async fn the_deadline_covers_the_queue() {
    let mock = Mock::new([stall()]);
    let client = limited(&RetryLayer::new(), &mock);
    let _hog = tokio::spawn(client.clone().oneshot(get()));
    tokio::task::yield_now().await;
    let error = client
        .oneshot(request("POST").extension(Deadline::after(secs(2))).empty())
        .await
        .unwrap_err();
    assert_eq!(
        (error.kind(), mock.elapsed(), mock.count()),
        (ErrorKind::Deadline, secs(2), 1)
    );
    assert!(!error.report().may_have_applied());
}

#[tokio::test(start_paused = true)]
async fn a_retry_that_gets_no_permit_in_time_returns_the_last_response() {
    let mock = Mock::new([hinted(503, "2").body("busy"), stall()]);
    let client = limited(&RetryLayer::new(), &mock);
    let call = tokio::spawn(
        client
            .clone()
            .oneshot(request("GET").extension(Deadline::after(secs(5))).empty()),
    );
    sleep(secs(1)).await;
    let _hog = tokio::spawn(client.oneshot(get()));
    let answer = call.await.unwrap();
    assert_eq!(
        (report(&answer).stop_reason(), mock.elapsed()),
        (StopReason::Deadline, secs(5))
    );
    assert_eq!(text(answer).await, "busy");
}

#[tokio::test(start_paused = true)]
async fn idle_handles_starve_nobody() {
    let mock = Mock::new([status(200).after(secs(1))]);
    let mut client = limited(&RetryLayer::builder().max_queued(1).build(), &mock);
    let first = client.ready().await.unwrap().call(get());
    let second = client.ready().await.unwrap().call(get());
    let mut idle: Vec<_> = (0..3).map(|_| Spawn::new(client.clone())).collect();
    for handle in &mut idle {
        assert_pending!(handle.poll_ready::<Request<Body>>());
    }
    let rest = join_all((0..5).map(|_| client.clone().oneshot(get())));
    let all = async { tokio::join!(rest, first, second) };
    let (rest, first, second) = tokio::time::timeout(secs(8), all).await.unwrap();
    assert!(first.is_ok() && second.is_ok() && rest.iter().all(Result::is_ok));
}

/// A transport with one connection, which is busy until its response is dropped.
#[derive(Clone)]
struct OneConnection(Mock, Arc<Semaphore>);

impl Service<Request<Body>> for OneConnection {
    type Response = Response<Body>;
    type Error = BoxError;
    type Future = <Mock as Service<Request<Body>>>::Future;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.0.poll_ready(cx)
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let (reply, connection) = (self.0.call(request), self.1.clone());
        Box::pin(async move {
            let connection = Arc::new(connection.acquire_owned().await?);
            let mut response = reply.await?;
            response.extensions_mut().insert(connection);
            Ok(response)
        })
    }
}

#[tokio::test(start_paused = true)]
async fn a_failed_response_is_let_go_before_the_next_attempt_needs_its_connection() {
    let mock = Mock::new([status(503).body("busy"), status(200)]);
    let client = RetryLayer::new().layer(OneConnection(mock, Arc::new(Semaphore::new(1))));
    assert_eq!(client.oneshot(get()).await.unwrap().status(), 200);
}

#[tokio::test(start_paused = true)]
async fn dropping_the_future_stops_everything() {
    let layer = RetryLayer::new();
    let mock = Mock::new([hinted(503, "6").body("busy"), status(200)]);
    let mut call = Box::pin(limited(&layer, &mock).oneshot(get()));
    assert!(tokio::time::timeout(secs(2), &mut call).await.is_err());
    assert_eq!(
        (layer.counters().waiting, layer.counters().held_bytes),
        (1, 4)
    );
    drop(call);

    sleep(secs(60)).await;
    assert_eq!(
        (
            mock.count(),
            layer.counters().waiting,
            layer.counters().held_bytes
        ),
        (1, 0, 0)
    );
    assert_eq!(
        tokio::runtime::Handle::current()
            .metrics()
            .num_alive_tasks(),
        0
    );
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn a_small_queue_loses_no_wake_up_across_threads() {
    let layer = RetryLayer::builder().max_queued(3).build();
    let client = ServiceBuilder::new()
        .layer(layer.clone())
        .concurrency_limit(2)
        .service_fn(async |_| {
            tokio::task::yield_now().await;
            Ok::<_, BoxError>(Response::new(Body::default()))
        });
    let workers = (0..32).map(|_| {
        let client = client.clone();
        tokio::spawn(async move {
            for _ in 0..200 {
                client.clone().oneshot(get()).await.unwrap();
            }
        })
    });
    let done = tokio::time::timeout(secs(120), join_all(workers))
        .await
        .unwrap();
    assert!(done.iter().all(Result::is_ok));
    assert_eq!(
        (layer.counters().attempts, layer.counters().queued),
        (6400, 0)
    );
}
