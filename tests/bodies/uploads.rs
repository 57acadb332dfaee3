//! Request bodies that are recorded and sent again.

use std::{
    convert::Infallible,
    fmt::Debug,
    io,
    pin::Pin,
    task::{Context, Poll},
};

use bytes::Bytes;
use fake_upstream::{FakeUpstream, Ledger, Step};
use futures_util::stream;
use http::{HeaderMap, Request};
use http_body::{Body, Frame, SizeHint};
use http_body_util::{BodyExt, Full};
use tokio::time::{Instant, sleep};
use tower::{BoxError, Layer};
use tower_http_retry::{ErrorKind, ReplayBody, RetryLayer, StopReason};

use crate::support::*;

fn has_read(arrival: usize, len: usize) -> impl Fn(&Ledger) -> bool {
    move |ledger| {
        let arrival = ledger.arrivals().get(arrival);
        arrival.is_some_and(|arrival| arrival.body_len >= len)
    }
}

/// A body whose size hint does not count down as it is read.
struct FixedHint(Boxed, u64);

impl Body for FixedHint {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        Pin::new(&mut self.0).poll_frame(cx)
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.1)
    }
}

#[tokio::test]
async fn a_sized_body_keeps_its_bytes_and_its_length() {
    const JSON: &str = r#"{"size":3}"#;
    for wire in WIRES {
        let full = Full::from(JSON).map_err(BoxError::from).boxed_unsync();
        let fixed = FixedHint(in_chunks(JSON.as_bytes(), 4), 10).boxed_unsync();
        for body in [full, fixed] {
            let upstream = FakeUpstream::start([Step::status(503), Step::ok()]);
            let response = wire.client().oneshot(put(upstream.url("/"), body)).await;
            assert_eq!(status_and_attempts(&response.unwrap()), (200, 2));
            for arrival in upstream.ledger().arrivals() {
                assert_eq!(arrival.body, JSON.as_bytes());
                assert_eq!(arrival.header("content-length"), Some("10"));
            }
        }
    }
}

#[tokio::test]
async fn a_stream_that_was_reset_midway_is_sent_from_its_start() {
    for wire in WIRES {
        let upstream = FakeUpstream::start([Step::reset_after(2), Step::ok()]);
        let (feed, body) = fed::<BoxError>();
        feed.send(data("aa")).unwrap();
        let call = tokio::spawn(wire.client().oneshot(put(upstream.url("/"), body)));
        upstream.wait_until(has_read(1, 2)).await;
        feed.send(data("bb")).unwrap();
        feed.send(data("cc")).unwrap();
        drop(feed);
        assert_eq!(status_and_attempts(&call.await.unwrap().unwrap()), (200, 2));
        assert_eq!(upstream.ledger().arrivals()[1].body, b"aabbcc");
    }
}

#[tokio::test]
async fn trailers_are_sent_again() {
    let trailers = HeaderMap::from_iter([("x-sum".parse().unwrap(), 7.into())]);
    for wire in WIRES {
        let upstream = FakeUpstream::start([Step::status(503), Step::status(502), Step::ok()]);
        let frames = [data::<BoxError>("a"), Ok(Frame::trailers(trailers.clone()))];
        let request = Request::put(upstream.url("/")).header("trailer", "x-sum");
        let request = request.body(streamed(stream::iter(frames))).unwrap();
        let response = wire.client().oneshot(request).await.unwrap();
        assert_eq!(status_and_attempts(&response), (200, 3));
        for arrival in upstream.ledger().arrivals() {
            assert_eq!(arrival.body, b"a");
            assert_eq!(arrival.trailers, trailers);
        }
    }
}

#[tokio::test]
async fn a_first_chunk_that_comes_during_the_retry_is_sent_once() {
    async fn check<B>(wire: Wire, wrap: fn(Boxed<io::Error>) -> B)
    where
        B: ReplayBody + Body<Data = Bytes, Error: Into<BoxError>> + Unpin,
    {
        let upstream = FakeUpstream::start([Step::status(503).early(), Step::ok()]);
        let (feed, body) = fed();
        let call = tokio::spawn(wire.client().oneshot(put(upstream.url("/"), wrap(body))));
        upstream.wait_until(has_read(1, 0)).await;
        feed.send(data("ping")).unwrap();
        drop(feed);
        assert_eq!(call.await.unwrap().unwrap().status(), 200);
        let ledger = upstream.ledger();
        let bodies = Vec::from_iter(ledger.arrivals().iter().map(|a| (&a.body[..], a.complete)));
        assert_eq!(bodies, [(&b""[..], false), (b"ping", true)]);
    }
    type Pinned = Pin<Box<dyn Body<Data = Bytes, Error = io::Error> + Send>>;
    for wire in WIRES {
        check(wire, |body| body).await;
        check(wire, |body| Box::pin(body) as Pinned).await;
        check(wire, axum::body::Body::new).await;
        check(wire, tonic::body::Body::new).await;
    }
}

#[tokio::test(start_paused = true)]
async fn an_old_attempt_that_still_reads_ends_in_an_error() {
    let (old_bodies, mut old_body) = tokio::sync::mpsc::unbounded_channel();
    let inner = mock(move |number, request: Request<Boxed>| {
        let reading = tokio::spawn(drain(request.into_body()));
        let old_bodies = old_bodies.clone();
        async move {
            if number == 1 {
                old_bodies.send(reading).unwrap();
                sleep(SECOND * 3 / 2).await;
                return respond(503, String::new());
            }
            assert_eq!(reading.await?.0, b"xxx");
            respond(200, String::new())
        }
    });
    let client = quick().build().layer(inner);
    let response = client.oneshot(put("/", trickle(3, SECOND))).await.unwrap();
    assert_eq!(status_and_attempts(&response), (200, 2));
    let (bytes, error) = old_body.recv().await.unwrap().await.unwrap();
    assert_eq!((&bytes[..], error.is_some()), (&b"x"[..], true));
}

#[tokio::test]
async fn an_old_attempt_that_cannot_be_failed_is_left_to_finish() {
    async fn check<E: Into<BoxError> + Debug + Send + 'static>(wire: Wire) {
        let upstream = FakeUpstream::start([Step::status(503).early(), Step::ok()]);
        let (feed, body) = fed::<E>();
        feed.send(data("aa")).unwrap();
        let call = tokio::spawn(wire.client().oneshot(put(upstream.url("/"), body)));
        upstream.wait_until(has_read(0, 2)).await;
        sleep(SECOND / 20).await;
        assert_eq!(upstream.ledger().arrivals().len(), 1);

        feed.send(data("bb")).unwrap();
        drop(feed);
        assert_eq!(status_and_attempts(&call.await.unwrap().unwrap()), (200, 2));
        for arrival in upstream.ledger().arrivals() {
            assert!(!arrival.complete || arrival.body == b"aabb");
        }
        assert!(upstream.ledger().arrivals()[1].complete);
    }
    for wire in WIRES {
        check::<Infallible>(wire).await;
        check::<hyper::Error>(wire).await;
    }
}

#[tokio::test(start_paused = true)]
async fn an_old_attempt_that_never_lets_go_costs_the_retry_and_not_the_response() {
    let inner = mock(async |_, request: Request<Boxed<Infallible>>| {
        tokio::spawn(drain(request.into_body()));
        respond(503, String::from("busy"))
    });
    let (_feed, body) = fed();
    let client = quick().build().layer(inner);
    let response = client.oneshot(put("/", body)).await.unwrap();
    assert_eq!(status_and_attempts(&response), (503, 1));
    assert_eq!(report(&response).stop_reason(), StopReason::NotReplayable);
    assert_eq!(response.collect().await.unwrap().to_bytes(), "busy");
}

#[tokio::test]
async fn a_stream_is_kept_up_to_one_mebibyte_and_sent_whole_past_it() {
    for wire in WIRES {
        for (len, first, outcome) in [
            (MIB, 503, (200, 2)),
            (MIB + 1, 503, (503, 1)),
            (3 * MIB, 200, (200, 1)),
        ] {
            let upstream = FakeUpstream::start([Step::status(first), Step::ok()]);
            let bytes = pattern(len);
            let request = put(upstream.url("/"), in_chunks(&bytes, 50_000));
            let response = wire.client().oneshot(request).await.unwrap();
            assert_eq!(status_and_attempts(&response), outcome);
            for arrival in upstream.ledger().arrivals() {
                assert!(arrival.complete && arrival.body == bytes);
            }
        }
    }
}

#[tokio::test]
async fn a_long_stream_is_repeated_only_if_nothing_was_lost() {
    let bytes = pattern(2 * MIB);
    for wire in WIRES {
        let refusal = Step::status(503).early();
        let upstream = FakeUpstream::start([refusal, Step::reset_after(MIB + 1), Step::ok()]);
        let (feed, body) = fed::<BoxError>();
        feed.send(data(bytes.slice(..9))).unwrap();
        let call = tokio::spawn(wire.client().oneshot(put(upstream.url("/"), body)));
        upstream.wait_until(has_read(1, 9)).await;
        feed.send(data(bytes.slice(9..))).unwrap();

        let error = call.await.unwrap().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Transport);
        assert_eq!(error.report().stop_reason(), StopReason::NotReplayable);
        assert_eq!(upstream.ledger().arrivals().len(), 2);
    }
}

#[tokio::test]
async fn a_boxed_body_that_is_in_memory_is_repeated_at_any_size() {
    let upstream = FakeUpstream::start([Step::status(503), Step::ok()]);
    let request = put(upstream.url("/"), Full::new(pattern(3 * MIB)).boxed());
    let response = Wire::Http1.client().oneshot(request).await.unwrap();
    assert_eq!(status_and_attempts(&response), (200, 2));
    assert!(upstream.ledger().arrivals()[1].body == pattern(3 * MIB));
}

#[tokio::test]
async fn a_failure_of_the_callers_stream_is_final_however_passing_it_looks() {
    for wire in WIRES {
        let upstream = FakeUpstream::start(Step::ok());
        let body = streamed(stream::iter([data("aa"), Err(reset())]));
        let result = wire.client().oneshot(put(upstream.url("/"), body)).await;
        let error = result.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::RequestBody);
        assert_eq!(error.report().attempts(), 1);
        assert!(upstream.ledger().effects().is_empty());
    }
}

#[tokio::test]
async fn an_upload_goes_on_after_an_early_success() {
    for wire in WIRES {
        let steps = [Step::status(503).early(), Step::ok().early()];
        let upstream = FakeUpstream::start(steps);
        let (feed, body) = fed::<BoxError>();
        feed.send(data("aa")).unwrap();
        let client = wire.client();
        let response = client.clone().oneshot(put(upstream.url("/"), body)).await;
        assert_eq!(status_and_attempts(&response.unwrap()), (200, 2));
        feed.send(data("bb")).unwrap();
        drop(feed);
        let ledger = upstream.wait_until(|l| l.arrivals()[1].complete).await;
        assert_eq!(ledger.arrivals()[1].body, b"aabb");
    }
}

#[tokio::test]
async fn dropping_the_call_stops_its_upload() {
    for wire in WIRES {
        let upstream = FakeUpstream::start(Step::ok());
        let (feed, body) = fed::<BoxError>();
        feed.send(data("aa")).unwrap();
        let client = wire.client();
        let call = tokio::spawn(client.clone().oneshot(put(upstream.url("/"), body)));
        upstream.wait_until(has_read(0, 2)).await;
        call.abort();
        let released = tokio::time::timeout(30 * SECOND, feed.closed()).await;
        assert!(released.is_ok(), "{wire:?}");
        assert!(!upstream.ledger().arrivals()[0].complete);
    }
}

#[tokio::test(start_paused = true)]
async fn max_elapsed_spares_a_slow_upload_and_ends_a_stalled_one() {
    let inner = mock(async |_, request: Request<Boxed>| {
        request.collect().await?;
        respond(200, String::new())
    });
    let client = RetryLayer::new().layer(inner);
    let slow = put("/", trickle(10, 500 * SECOND));
    assert_eq!(client.clone().oneshot(slow).await.unwrap().status(), 200);

    let started = Instant::now();
    let stalled = put("/", trickle(1, 900 * SECOND));
    let error = client.oneshot(stalled).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::MaxElapsed);
    assert_eq!(started.elapsed(), 600 * SECOND);
}
