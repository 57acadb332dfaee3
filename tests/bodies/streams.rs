//! Responses that last: event streams, upgrades and the deadline.

use fake_upstream::{FakeUpstream, Step};
use futures_util::{StreamExt, stream};
use http::{Request, Response};
use http_body_util::BodyExt;
use hyper_util::rt::TokioIo;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    time::{Instant, sleep},
};
use tower::Layer;
use tower_http_retry::{Deadline, RetryLayer};

use crate::support::*;

const HOUR: std::time::Duration = std::time::Duration::from_secs(3600);

#[tokio::test]
async fn an_event_comes_through_while_its_stream_is_open() {
    for wire in WIRES {
        let events = Step::ok().header("content-type", "Text/Event-Stream; charset=utf-8");
        let events = events.chunk("data: 1\n\n").pause(HOUR).chunk("data: 2\n\n");
        let upstream = FakeUpstream::start([Step::status(503), events]);
        let client = quick().buffer_response(MIB).build().layer(wire.bare());
        let mut response = client.oneshot(get(upstream.url("/"))).await.unwrap();
        let frame = response.frame().await.unwrap().unwrap();
        assert_eq!(frame.into_data().unwrap(), "data: 1\n\n");
    }
}

#[tokio::test(start_paused = true)]
async fn the_defaults_neither_delay_nor_cut_a_long_stream() {
    let inner = mock(async |_, _| respond(200, trickle(3, HOUR)));
    let started = Instant::now();
    let mut response = RetryLayer::new()
        .layer(inner)
        .oneshot(get("/"))
        .await
        .unwrap();
    for hours in 0..3 {
        assert_eq!(started.elapsed(), hours * HOUR);
        response.frame().await.unwrap().unwrap();
    }
    assert!(response.frame().await.is_none());
}

#[tokio::test(start_paused = true)]
async fn the_deadline_ends_a_body_that_trickles_or_stalls() {
    for (gap, len) in [(3 * SECOND, 3), (HOUR, 0)] {
        let inner = mock(move |_, _| async move { respond(200, trickle(9, gap)) });
        let started = Instant::now();
        let mut request = get("/");
        request
            .extensions_mut()
            .insert(Deadline::after(10 * SECOND));
        let response = RetryLayer::new().layer(inner).oneshot(request).await;
        let (bytes, error) = drain(response.unwrap().into_body()).await;
        assert_eq!((bytes.len(), started.elapsed()), (len, 10 * SECOND));
        assert!(error.unwrap().is_deadline());
    }
}

#[tokio::test(start_paused = true)]
async fn the_deadline_ends_a_body_that_never_waits() {
    let inner = mock(async |_, _| -> Result<Response<Boxed>, _> {
        respond(200, streamed(stream::repeat("x").map(data)))
    });
    let client = quick().deadline(SECOND).build().layer(inner);
    let mut response = client.oneshot(get("/")).await.unwrap();
    response.frame().await.unwrap().unwrap();
    sleep(SECOND).await;
    assert!(response.frame().await.unwrap().unwrap_err().is_deadline());
}

#[tokio::test]
async fn an_upgrade_works_after_a_retry_and_outlives_the_deadline() {
    let accept = Step::status(101).header("connection", "upgrade");
    let upstream = FakeUpstream::start([Step::status(503), accept.header("upgrade", "websocket")]);
    let request = Request::get(upstream.url("/")).header("connection", "upgrade");
    let request = request.header("upgrade", "websocket").body(String::new());
    let layer = quick().deadline(HOUR).buffer_response(MIB).build();
    let response = layer.layer(Wire::Http1.bare()).oneshot(request.unwrap());
    let response = response.await.unwrap();
    assert_eq!(status_and_attempts(&response), (101, 2));

    let mut socket = TokioIo::new(hyper::upgrade::on(response).await.unwrap());
    tokio::time::pause();
    tokio::time::advance(2 * HOUR).await;
    tokio::time::resume();
    socket.write_u32(0xfeed).await.unwrap();
    assert_eq!(socket.read_u32().await.unwrap(), 0xfeed);
}
