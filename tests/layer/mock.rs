//! A scripted inner service for the paused clock.

use std::{
    io,
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use http::{HeaderName, HeaderValue, Request, Response, request::Parts};
use http_body_util::{BodyExt, Full};
use tokio::time::Instant;
use tower::{BoxError, Layer, Service};
use tower_http_retry::{Backoff, Error, Report, ResponseBody, RetryBuilder, RetryLayer};

pub(crate) type Body = Full<Bytes>;
pub(crate) type Answer = Result<Response<ResponseBody<Body>>, Error>;

pub(crate) const URL: &str = "http://api.test/things";

/// The longest duration that the layer returns.
pub(crate) const THIRTY_YEARS: Duration = secs(30 * 365 * 24 * 3600);

pub(crate) const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

pub(crate) const fn millis(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub(crate) fn request(method: &str) -> http::request::Builder {
    Request::builder().method(method).uri(URL)
}

pub(crate) fn get() -> Request<Body> {
    request("GET").empty()
}

pub(crate) fn post() -> Request<Body> {
    request("POST").body("12 EUR".into()).unwrap()
}

pub(crate) trait BuilderExt {
    fn empty(self) -> Request<Body>;
}

impl BuilderExt for http::request::Builder {
    fn empty(self) -> Request<Body> {
        self.body(Body::default()).unwrap()
    }
}

/// A builder whose every wait is this long.
pub(crate) fn fixed(wait: Duration) -> RetryBuilder {
    RetryLayer::builder().backoff(Backoff::fixed(wait))
}

pub(crate) fn report<B>(answer: &Result<Response<B>, Error>) -> &Report {
    match answer {
        Ok(response) => response
            .extensions()
            .get()
            .expect("the response has no report"),
        Err(error) => error.report(),
    }
}

pub(crate) async fn text(answer: Answer) -> Bytes {
    answer
        .unwrap()
        .into_body()
        .collect()
        .await
        .unwrap()
        .to_bytes()
}

#[derive(Clone, Debug)]
pub(crate) struct Reply {
    delay: Duration,
    outcome: Result<Response<Body>, io::ErrorKind>,
}

pub(crate) fn status(status: u16) -> Reply {
    Reply {
        delay: Duration::ZERO,
        outcome: Ok(Response::builder()
            .status(status)
            .body(Body::default())
            .unwrap()),
    }
}

pub(crate) fn hinted(code: u16, retry_after: &str) -> Reply {
    status(code).header("retry-after", retry_after)
}

pub(crate) fn io_error(kind: io::ErrorKind) -> Reply {
    Reply {
        delay: Duration::ZERO,
        outcome: Err(kind),
    }
}

pub(crate) fn refused() -> Reply {
    io_error(io::ErrorKind::ConnectionRefused)
}

pub(crate) fn reset() -> Reply {
    io_error(io::ErrorKind::ConnectionReset)
}

pub(crate) fn stall() -> Reply {
    status(200).after(secs(1_000_000))
}

impl Reply {
    pub(crate) fn after(self, delay: Duration) -> Self {
        Self { delay, ..self }
    }

    pub(crate) fn header(mut self, name: &'static str, value: &str) -> Self {
        let headers = self.outcome.as_mut().unwrap().headers_mut();
        headers.append(
            HeaderName::from_static(name),
            HeaderValue::from_str(value).unwrap(),
        );
        self
    }

    pub(crate) fn body(mut self, body: impl Into<Body>) -> Self {
        *self.outcome.as_mut().unwrap().body_mut() = body.into();
        self
    }

    pub(crate) async fn send(self) -> Result<Response<Body>, BoxError> {
        if !self.delay.is_zero() {
            tokio::time::sleep(self.delay).await;
        }
        self.outcome.map_err(|kind| io::Error::from(kind).into())
    }
}

#[derive(Clone)]
pub(crate) struct Arrival {
    /// The time since the mock was made.
    pub(crate) at: Duration,
    pub(crate) head: Parts,
    pub(crate) body: Bytes,
}

type Script = dyn Fn(usize, &Parts) -> Reply + Send + Sync;

/// It panics on a `call` without a fresh `poll_ready`, and its clones start unready.
pub(crate) struct Mock {
    script: Arc<Script>,
    arrivals: Arc<Mutex<Vec<Arrival>>>,
    made: Instant,
    is_ready: bool,
}

impl Mock {
    /// The last reply repeats.
    pub(crate) fn new(replies: impl Into<Vec<Reply>>) -> Self {
        let replies = replies.into();
        Self::from_fn(move |index, _| replies[index.min(replies.len() - 1)].clone())
    }

    pub(crate) fn from_fn(script: impl Fn(usize, &Parts) -> Reply + Send + Sync + 'static) -> Self {
        Self {
            script: Arc::new(script),
            arrivals: Arc::default(),
            made: Instant::now(),
            is_ready: false,
        }
    }

    pub(crate) async fn send(&self, layer: &RetryLayer, request: Request<Body>) -> Answer {
        layer.layer(self.clone()).oneshot(request).await
    }

    pub(crate) fn arrivals(&self) -> Vec<Arrival> {
        self.arrivals.lock().unwrap().clone()
    }

    pub(crate) fn count(&self) -> usize {
        self.arrivals.lock().unwrap().len()
    }

    pub(crate) fn times(&self) -> Vec<Duration> {
        self.arrivals().iter().map(|arrival| arrival.at).collect()
    }

    /// The value of a header in each arrival, or "" where it is missing.
    pub(crate) fn sent(&self, name: &str) -> Vec<String> {
        let value = |arrival: &Arrival| Some(arrival.head.headers.get(name)?.to_str().ok()?.into());
        self.arrivals()
            .iter()
            .map(|arrival| value(arrival).unwrap_or_default())
            .collect()
    }

    pub(crate) fn elapsed(&self) -> Duration {
        self.made.elapsed()
    }
}

impl Clone for Mock {
    fn clone(&self) -> Self {
        Self {
            script: self.script.clone(),
            arrivals: self.arrivals.clone(),
            made: self.made,
            is_ready: false,
        }
    }
}

impl Service<Request<Body>> for Mock {
    type Response = Response<Body>;
    type Error = BoxError;
    type Future = Pin<Box<dyn Future<Output = Result<Response<Body>, BoxError>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.is_ready = true;
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        assert!(
            std::mem::take(&mut self.is_ready),
            "called without a fresh poll_ready"
        );
        let (head, body) = request.into_parts();
        let mut arrivals = self.arrivals.lock().unwrap();
        let reply = (self.script)(arrivals.len(), &head);
        arrivals.push(Arrival {
            at: self.made.elapsed(),
            head,
            body: body.into_inner().unwrap_or_default(),
        });
        Box::pin(reply.send())
    }
}
