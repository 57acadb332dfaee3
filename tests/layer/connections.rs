//! Connects that hang and connections that die, with hyper-util's client.

use std::{
    future::pending,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use fake_upstream::{FakeUpstream, Script, Step};
use http::{Request, Uri};
use hyper_util::{
    client::legacy::{
        Client,
        connect::{Connect, HttpConnector, capture_connection},
    },
    rt::{TokioExecutor, TokioIo},
};
use tokio::net::TcpStream;
use tower::{BoxError, Layer, ServiceBuilder, ServiceExt, service_fn, util::BoxCloneSyncService};
use tower_http_retry::{ConnectTimerLayer, ErrorKind, Failure, Outcome, RetryLayer};

use crate::mock::*;

/// Long enough for an answer on a busy machine.
const ATTEMPT: Duration = secs(1);

fn layer() -> RetryLayer {
    fixed(millis(1)).attempt_timeout(ATTEMPT).build()
}

/// A connector whose first `hangs` connects never end.
fn hanging(hangs: usize) -> BoxCloneSyncService<Uri, TokioIo<TcpStream>, BoxError> {
    let connects = Arc::new(AtomicUsize::new(0));
    BoxCloneSyncService::new(service_fn(move |uri| {
        let does_hang = connects.fetch_add(1, SeqCst) < hangs;
        async move {
            if does_hang {
                pending::<()>().await;
            }
            Ok(HttpConnector::new().oneshot(uri).await?)
        }
    }))
}

fn client<C: Connect + Clone>(connector: C, http2: bool) -> Client<C, Body> {
    Client::builder(TokioExecutor::new())
        .http2_only(http2)
        .build(connector)
}

fn pay(upstream: &FakeUpstream) -> Request<Body> {
    Request::post(upstream.url("/"))
        .body("12 EUR".into())
        .unwrap()
}

#[tokio::test]
async fn a_connect_that_hangs_is_retried_as_unsent() {
    for http2 in [false, true] {
        let upstream = FakeUpstream::start(Step::status(201));
        let plain = layer().layer(client(hanging(1), http2));
        let first = plain.oneshot(pay(&upstream)).await;

        // A box hides whose error it is, so here the connector has to tell.
        let timed = client(ConnectTimerLayer::new().layer(hanging(1)), http2);
        let boxed = ServiceBuilder::new()
            .layer(layer())
            .buffer(1)
            .service(timed);
        let second = boxed.oneshot(pay(&upstream)).await;

        for answer in [first, second] {
            let outcomes: Vec<_> = report(&answer)
                .history()
                .iter()
                .map(|a| a.outcome)
                .collect();
            let created = Outcome::Status(http::StatusCode::CREATED);
            assert_eq!(outcomes, [Outcome::Error(ErrorKind::Connect), created]);
        }
        assert_eq!(upstream.ledger().effects().len(), 2);
    }
}

#[tokio::test(start_paused = true)]
async fn the_connector_layer_ends_a_connect_without_an_attempt_timeout() {
    let timed = client(ConnectTimerLayer::new().layer(hanging(usize::MAX)), false);
    let answer = fixed(secs(0)).build().layer(timed).oneshot(post()).await;
    let report = report(&answer);
    assert_eq!((report.attempts(), report.elapsed()), (4, secs(120)));
    assert!(!report.may_have_applied());
}

#[tokio::test]
async fn a_timeout_proves_nothing_once_the_request_may_have_left() {
    let upstream = FakeUpstream::start(Step::status(201).stall_response());
    let plain = || client(HttpConnector::new(), false);
    let connected = layer().layer(plain()).oneshot(pay(&upstream));

    let mut captured = pay(&upstream);
    let users = capture_connection(&mut captured);
    let captured = layer().layer(plain()).oneshot(captured);

    let rebuilding = plain().map_request(|mut request: Request<Body>| {
        request.extensions_mut().clear();
        request
    });
    let rebuilt = layer().layer(rebuilding).oneshot(pay(&upstream));

    let answers = tokio::join!(connected, captured, rebuilt);
    for answer in <[_; 3]>::from(answers) {
        assert_eq!(report(&answer).failure(), Some(Failure::OutcomeUnknown));
        assert_eq!(report(&answer).attempts(), 1);
    }
    assert!(users.connection_metadata().is_some());
}

#[tokio::test]
async fn a_connection_on_which_an_attempt_timed_out_is_not_used_again() {
    let dies_after_one = || {
        FakeUpstream::start(Script::from_fn(|arrival, _| {
            match (arrival.connection, arrival.number) {
                (1, 2..) => Step::stall(),
                _ => Step::ok(),
            }
        }))
    };
    let http2 = || client(HttpConnector::new(), true);
    let plain = layer().layer(http2().map_err(std::convert::identity));
    let boxed = layer().layer(tower::buffer::Buffer::new(http2(), 1));
    let (first, second) = (dies_after_one(), dies_after_one());
    for _ in 0..3 {
        let get = |upstream: &FakeUpstream| Request::get(upstream.url("/")).empty();
        let (a, b) = tokio::join!(
            plain.clone().oneshot(get(&first)),
            boxed.clone().oneshot(get(&second))
        );
        assert!(a.is_ok() && b.is_ok());
    }
    for upstream in [first, second] {
        let connections: Vec<_> = upstream
            .ledger()
            .arrivals()
            .iter()
            .map(|a| a.connection)
            .collect();
        assert_eq!(connections, [1, 1, 2, 2]);
    }
}

#[tokio::test]
async fn a_failed_connect_after_a_connection_is_a_later_hops() {
    let closed = FakeUpstream::start(Step::ok());
    closed.refuse_connections(Duration::MAX);
    let upstream = FakeUpstream::start(Step::status(303).header("location", closed.url("/")));
    let follower =
        tower_http::follow_redirect::FollowRedirect::new(client(HttpConnector::new(), false));
    let hidden = BoxCloneSyncService::new(follower.preserve_extensions(false));
    let answer = RetryLayer::new()
        .layer(hidden)
        .oneshot(pay(&upstream))
        .await;
    assert_eq!(report(&answer).failure(), Some(Failure::OutcomeUnknown));
    assert_eq!(upstream.ledger().arrivals().len(), 1);
}
