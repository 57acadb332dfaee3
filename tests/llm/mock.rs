//! An API in memory, for tests on the paused clock.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{HeaderValue, Request, Response};
use http_body::{Body, Frame};
use http_body_util::{BodyExt, StreamBody, combinators::UnsyncBoxBody};
use tokio::time::{Instant, sleep};
use tower::{BoxError, Layer, service_fn};
use tower_http_retry::{Error, ReplayBody, Report, ResponseBody, RetryLayer};

pub(crate) const MINUTE: Duration = Duration::from_secs(60);
pub(crate) const DAY: Duration = Duration::from_secs(24 * 60 * 60);

pub(crate) type MockBody = UnsyncBoxBody<Bytes, io::Error>;

/// One attempt's response.
#[derive(Clone, Default)]
pub(crate) struct Reply {
    status: u16,
    headers: Vec<(&'static str, &'static str)>,
    delay: Duration,
    /// Each chunk, after a pause. `None` is a reset.
    chunks: Vec<(Duration, Option<Bytes>)>,
}

impl Reply {
    pub(crate) fn status(status: u16) -> Self {
        Self {
            status,
            ..Self::default()
        }
    }

    pub(crate) fn events() -> Self {
        Self::status(200).header("content-type", "text/event-stream; charset=utf-8")
    }

    pub(crate) fn header(mut self, name: &'static str, value: &'static str) -> Self {
        self.headers.push((name, value));
        self
    }

    pub(crate) fn delay(self, delay: Duration) -> Self {
        Self { delay, ..self }
    }

    pub(crate) fn chunk(self, bytes: impl AsRef<[u8]>) -> Self {
        self.after(Duration::ZERO, bytes)
    }

    pub(crate) fn after(mut self, pause: Duration, bytes: impl AsRef<[u8]>) -> Self {
        let bytes = Bytes::copy_from_slice(bytes.as_ref());
        self.chunks.push((pause, Some(bytes)));
        self
    }

    pub(crate) fn reset(mut self) -> Self {
        self.chunks.push((Duration::ZERO, None));
        self
    }

    async fn into_response(self) -> Response<MockBody> {
        pause(self.delay).await;
        let frames = stream::iter(self.chunks).then(async |(time, bytes)| {
            pause(time).await;
            let frame = bytes.map(Frame::data);
            frame.ok_or(io::ErrorKind::ConnectionReset.into())
        });
        let mut response = Response::new(StreamBody::new(frames).boxed_unsync());
        *response.status_mut() = self.status.try_into().unwrap();
        for (name, value) in self.headers {
            let value = HeaderValue::from_static(value);
            response.headers_mut().append(name, value);
        }
        response
    }
}

async fn pause(time: Duration) {
    if !time.is_zero() {
        sleep(time).await;
    }
}

/// What a call came to.
pub(crate) struct Called {
    pub(crate) result: Result<Response<ResponseBody<MockBody>>, Error>,
    pub(crate) attempts: usize,
    /// The time until the caller had the result.
    pub(crate) elapsed: Duration,
}

impl Called {
    pub(crate) fn report(&self) -> &Report {
        match &self.result {
            Ok(response) => response.extensions().get().expect("a report"),
            Err(error) => error.report(),
        }
    }

    pub(crate) fn body(self) -> ResponseBody<MockBody> {
        self.result.unwrap().into_body()
    }

    pub(crate) async fn text(self) -> String {
        let bytes = self.body().collect().await.unwrap().to_bytes();
        String::from_utf8(bytes.into()).unwrap()
    }
}

pub(crate) fn post<B>(path: &str, body: B) -> Request<B> {
    let request = Request::post(format!("https://llm.example{path}"));
    request.body(body).unwrap()
}

/// A request that only generates.
pub(crate) fn prompt(path: &str) -> Request<String> {
    post(path, r#"{"model":"m","input":"Hello"}"#.to_owned())
}

/// Makes one call. Each attempt's body is read, and the last reply repeats.
pub(crate) async fn call_with<B>(
    layer: &RetryLayer,
    request: Request<B>,
    replies: &[Reply],
) -> Called
where
    B: ReplayBody + Body<Data: Send, Error: Into<BoxError>>,
{
    let (attempts, replies) = (Arc::new(AtomicUsize::new(0)), replies.to_vec());
    let count = attempts.clone();
    let api = service_fn(move |request: Request<B>| {
        let reply = replies[count.fetch_add(1, Relaxed).min(replies.len() - 1)].clone();
        async move {
            request.collect().await.map_err(Into::into)?;
            Ok::<_, BoxError>(reply.into_response().await)
        }
    });
    let started = Instant::now();
    let result = layer.layer(api).oneshot(request).await;
    Called {
        result,
        attempts: attempts.load(Relaxed),
        elapsed: started.elapsed(),
    }
}

pub(crate) async fn call(request: Request<String>, replies: &[Reply]) -> Called {
    call_with(&RetryLayer::llm().build(), request, replies).await
}

/// Whether a request is sent again after a 500.
pub(crate) async fn is_repeated<B>(request: Request<B>) -> bool
where
    B: ReplayBody + Body<Data: Send, Error: Into<BoxError>>,
{
    let replies = [Reply::status(500), Reply::status(200)];
    let called = call_with(&RetryLayer::llm().build(), request, &replies).await;
    called.attempts > 1
}
