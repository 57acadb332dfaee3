//! Clients, bodies and inner services for the tests.

use std::{
    io,
    sync::{Arc, Mutex},
    time::Duration,
};

use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use http::{Request, Response};
use http_body::{Body, Frame};
use http_body_util::{BodyExt, StreamBody, combinators::UnsyncBoxBody};
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::TokioExecutor,
};
use tokio::sync::mpsc;
use tower::{BoxError, Layer, service_fn, util::BoxCloneService};
use tower_http_retry::{Backoff, Report, Retry, RetryBuilder, RetryLayer};

pub(crate) type Boxed<E = BoxError> = UnsyncBoxBody<Bytes, E>;
pub(crate) type Hyper<B> = Client<HttpConnector, B>;

pub(crate) const SECOND: Duration = Duration::from_secs(1);
pub(crate) const MIB: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Wire {
    Http1,
    Http2,
}

pub(crate) const WIRES: [Wire; 2] = [Wire::Http1, Wire::Http2];

impl Wire {
    pub(crate) fn bare<B: Body<Data: Send> + Send>(self) -> Hyper<B> {
        let mut connector = HttpConnector::new();
        connector.set_nodelay(true);
        Client::builder(TokioExecutor::new())
            .http2_only(self == Self::Http2)
            .build(connector)
    }

    pub(crate) fn client<B: Body<Data: Send> + Send>(self) -> Retry<Hyper<B>> {
        quick().build().layer(self.bare())
    }
}

/// The defaults, with next to no backoff.
pub(crate) fn quick() -> RetryBuilder {
    RetryLayer::builder().backoff(Backoff::fixed(Duration::from_millis(1)))
}

/// An inner service that is given the number of each attempt, from 1.
pub(crate) fn mock<B: 'static, R, F>(
    answer: impl Fn(u32, Request<B>) -> F + Send + Sync + 'static,
) -> BoxCloneService<Request<B>, Response<R>, BoxError>
where
    F: Future<Output = Result<Response<R>, BoxError>> + Send + 'static,
{
    let shared = Arc::new((answer, Mutex::new(0)));
    BoxCloneService::new(service_fn(move |request| {
        let mut number = shared.1.lock().unwrap();
        *number += 1;
        (shared.0)(*number, request)
    }))
}

pub(crate) fn respond<R>(status: u16, body: R) -> Result<Response<R>, BoxError> {
    Ok(Response::builder().status(status).body(body)?)
}

pub(crate) fn reset() -> BoxError {
    io::Error::from(io::ErrorKind::ConnectionReset).into()
}

pub(crate) fn get(url: impl AsRef<str>) -> Request<String> {
    Request::get(url.as_ref()).body(String::new()).unwrap()
}

pub(crate) fn put<B>(url: impl AsRef<str>, body: B) -> Request<B> {
    Request::put(url.as_ref()).body(body).unwrap()
}

/// Bytes in which a shifted or repeated part would show.
pub(crate) fn pattern(len: usize) -> Bytes {
    let period: Vec<u8> = (0..251).collect();
    Bytes::from(period.repeat(len / period.len() + 1)).slice(..len)
}

pub(crate) fn data<E>(bytes: impl Into<Bytes>) -> Result<Frame<Bytes>, E> {
    Ok(Frame::data(bytes.into()))
}

pub(crate) fn streamed<E: 'static>(
    frames: impl Stream<Item = Result<Frame<Bytes>, E>> + Send + 'static,
) -> Boxed<E> {
    StreamBody::new(frames).boxed_unsync()
}

pub(crate) fn in_chunks(bytes: &[u8], size: usize) -> Boxed {
    let chunks: Vec<_> = bytes.chunks(size).map(Bytes::copy_from_slice).collect();
    streamed(stream::iter(chunks).map(data))
}

/// A body that yields `count` bytes, each after `gap`.
pub(crate) fn trickle(count: usize, gap: Duration) -> Boxed {
    streamed(stream::iter(0..count).then(move |_| async move {
        tokio::time::sleep(gap).await;
        data("x")
    }))
}

pub(crate) type Feed<E> = mpsc::UnboundedSender<Result<Frame<Bytes>, E>>;

/// A body that the test feeds. It ends when the feed is dropped.
pub(crate) fn fed<E: Send + 'static>() -> (Feed<E>, Boxed<E>) {
    let (feed, mut frames) = mpsc::unbounded_channel();
    let body = streamed(stream::poll_fn(move |cx| frames.poll_recv(cx)));
    (feed, body)
}

/// The bytes of a body, and the error that ended it, if one did.
pub(crate) async fn drain<B: Body<Data = Bytes>>(body: B) -> (Vec<u8>, Option<B::Error>) {
    let mut body = std::pin::pin!(body);
    let mut bytes = Vec::new();
    // As hyper does, this trusts `is_end_stream` and does not ask for the final `None`.
    while !body.is_end_stream() {
        match body.frame().await {
            Some(Ok(frame)) => bytes.extend_from_slice(frame.data_ref().map_or(&[], |data| data)),
            Some(Err(error)) => return (bytes, Some(error)),
            None => break,
        }
    }
    (bytes, None)
}

#[track_caller]
pub(crate) fn report<B>(response: &Response<B>) -> &Report {
    response.extensions().get().expect("a report")
}

pub(crate) fn status_and_attempts<B>(response: &Response<B>) -> (u16, u32) {
    let report = response.extensions().get();
    (
        response.status().as_u16(),
        report.map_or(1, Report::attempts),
    )
}
