//! A hyper-util client, and the shapes of its errors.

use std::{error::Error, io, time::Duration};

use bytes::Bytes;
use fake_upstream::{FakeUpstream, Script};
use http::{Request, Response, request::Builder};
use http_body_util::{BodyExt, Channel, Full, channel::Sender, combinators::BoxBody};
use hyper::body::Incoming;
use hyper_util::{
    client::legacy::{Client, ResponseFuture, connect::HttpConnector},
    rt::TokioExecutor,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Protocol {
    Http1,
    Http2,
}

impl Protocol {
    pub(crate) fn pick<T>(self, http1: T, http2: T) -> T {
        if self == Self::Http1 { http1 } else { http2 }
    }
}

pub(crate) struct Rig {
    pub(crate) upstream: FakeUpstream,
    client: Client<HttpConnector, BoxBody<Bytes, io::Error>>,
}

impl Rig {
    pub(crate) fn new(protocol: Protocol, script: impl Into<Script>) -> Self {
        Self {
            upstream: FakeUpstream::start(script),
            client: Client::builder(TokioExecutor::new())
                .http2_only(protocol == Protocol::Http2)
                .build_http(),
        }
    }

    pub(crate) fn request(&self, method: &str) -> Builder {
        let url = self.upstream.url("/things?sig=s3cr3t");
        Request::builder().method(method).uri(url)
    }

    pub(crate) fn send(&self, request: Builder, body: impl Into<Bytes>) -> ResponseFuture {
        let body = Full::new(body.into()).map_err(io::Error::other).boxed();
        self.client.request(request.body(body).unwrap())
    }

    pub(crate) fn get(&self) -> ResponseFuture {
        self.send(self.request("GET"), "")
    }

    pub(crate) fn post(&self) -> ResponseFuture {
        self.send(self.request("POST"), "order")
    }

    pub(crate) fn upload(&self) -> (Sender<Bytes, io::Error>, ResponseFuture) {
        let (sender, body) = Channel::new(8);
        let request = self.request("PUT").header("trailer", "x-sum");
        let request = request.body(body.boxed()).unwrap();
        (sender, self.client.request(request))
    }

    pub(crate) fn effects(&self) -> usize {
        self.upstream.ledger().effects().len()
    }
}

pub(crate) async fn text(response: Response<Incoming>) -> Bytes {
    response.into_body().collect().await.unwrap().to_bytes()
}

pub(crate) async fn promptly<T>(future: impl Future<Output = T>) -> T {
    let patience = Duration::from_secs(60);
    tokio::time::timeout(patience, future).await.unwrap()
}

pub(crate) async fn stays_pending(future: impl Future) -> bool {
    let patience = Duration::from_millis(100);
    tokio::time::timeout(patience, future).await.is_err()
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Shape {
    IncompleteMessage,
    Io(io::ErrorKind),
    RemoteReset(h2::Reason),
    RemoteGoAway,
}

pub(crate) fn shape(error: &(dyn Error + 'static)) -> Shape {
    let known = |cause: &(dyn Error + 'static)| {
        if let Some(error) = cause.downcast_ref::<hyper::Error>() {
            return error
                .is_incomplete_message()
                .then_some(Shape::IncompleteMessage);
        }
        let Some(error) = cause.downcast_ref::<h2::Error>() else {
            return Some(Shape::Io(cause.downcast_ref::<io::Error>()?.kind()));
        };
        match error.get_io() {
            Some(error) => Some(Shape::Io(error.kind())),
            None if !error.is_remote() => None,
            None if error.is_go_away() => Some(Shape::RemoteGoAway),
            None => error.reason().map(Shape::RemoteReset),
        }
    };
    std::iter::successors(Some(error), |&cause| cause.source())
        .find_map(known)
        .unwrap_or_else(|| panic!("unknown shape: {error:?}"))
}
