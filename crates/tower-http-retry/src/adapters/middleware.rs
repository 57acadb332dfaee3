//! The call as a reqwest-middleware `Middleware`.

use std::{
    error::Error as StdError,
    fmt, mem,
    pin::Pin,
    sync::{
        Arc, Mutex, OnceLock, PoisonError,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll, Waker},
};

use bytes::Bytes;
use http::{Extensions, Request, Response, Uri};
use http_body::{Body as HttpBody, Frame, SizeHint};
use reqwest::{Body, ClientBuilder, Url, redirect};
use reqwest_middleware::{ClientWithMiddleware, Middleware, Next};
use tower::{BoxError, Service};

use super::reqwest::{
    attempt_error, attempt_response, cut_to_origin, final_response, watched_client,
    watching_redirects,
};
use crate::{
    call::{Call, Readiness},
    classify::ErrorKind,
    layer::RetryLayer,
    policy::{Account, Deadline, IdempotencyKey, Policy, Repeatable, Resend},
    report::Error,
};

impl RetryLayer {
    /// Makes a reqwest client that retries. This is the best way to use the layer with reqwest.
    ///
    /// reqwest's own retries are turned off, and the layer sees each redirect. So it knows that a
    /// POST which could not connect was not sent, and retries it. `redirects` replaces any policy
    /// that was set on `builder`.
    ///
    /// ```no_run
    /// use reqwest::{Client, redirect};
    /// use tower_http_retry::RetryLayer;
    ///
    /// # async fn run() -> Result<(), Box<dyn std::error::Error>> {
    /// let client = RetryLayer::new().reqwest_client(Client::builder(), redirect::Policy::default())?;
    /// let response = client.get("https://api.example.com/orders").send().await?;
    /// # Ok(()) }
    /// ```
    ///
    /// To add middleware that runs for each attempt, pass the client to reqwest-middleware's
    /// `ClientBuilder::from_client`.
    pub fn reqwest_client(
        &self,
        builder: ClientBuilder,
        redirects: redirect::Policy,
    ) -> reqwest::Result<ClientWithMiddleware> {
        let client = reqwest_middleware::ClientBuilder::new(watched_client(builder, redirects)?);
        Ok(client.with(Watching(self.clone())).build())
    }
}

/// Retries on a client that you have built: `ClientBuilder::new(client).with(RetryLayer::new())`.
///
/// The layer cannot see that client's redirects, so it takes any error to be perhaps that of a later
/// hop. [`RetryLayer::reqwest_client`] makes a client without that limit.
#[async_trait::async_trait]
impl Middleware for RetryLayer {
    async fn handle(
        &self,
        request: reqwest::Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> reqwest_middleware::Result<reqwest::Response> {
        call(self, false, request, extensions, next).await
    }
}

/// The layer, on a client whose redirects it watches.
struct Watching(RetryLayer);

#[async_trait::async_trait]
impl Middleware for Watching {
    async fn handle(
        &self,
        request: reqwest::Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> reqwest_middleware::Result<reqwest::Response> {
        call(&self.0, true, request, extensions, next).await
    }
}

async fn call(
    layer: &RetryLayer,
    is_watched: bool,
    mut template: reqwest::Request,
    extensions: &mut Extensions,
    next: Next<'_>,
) -> reqwest_middleware::Result<reqwest::Response> {
    let (headers, body) = (
        mem::take(template.headers_mut()),
        template.body_mut().take(),
    );
    let mut request = Request::try_from(copy(&template)).map_err(reqwest::Error::without_url)?;
    *request.headers_mut() = headers;
    request.extensions_mut().extend(extensions.clone());
    let chain = Chain {
        uri: request.uri().clone(),
        moved_url: OnceLock::new(),
        has_body: body.is_some(),
        template,
        next,
        extensions: Mutex::new(extensions),
        is_watched,
    };
    if let Some(body) = body {
        *request.body_mut() = body;
    }

    // The rest of the chain is only borrowed, so a response body cannot fetch a range through it.
    let ready = Readiness::Ready;
    let result = Call::start(&layer.middleware, &chain, ready, request, |_, _| {}).await;
    match result {
        Ok(response) => Ok(final_response(response, chain.url().clone())),
        Err(error) => Err(final_error(error, chain.url().clone())),
    }
}

fn copy(template: &reqwest::Request) -> reqwest::Request {
    template.try_clone().expect("the template has no body")
}

/// The middleware after ours, and the client, as a way to send one attempt.
struct Chain<'a, 'e> {
    /// The request without headers or body. It keeps the parsed URL, and any timeout.
    template: reqwest::Request,
    uri: Uri,
    /// The URL, if an `on_request` hook has changed it.
    moved_url: OnceLock<Url>,
    has_body: bool,
    next: Next<'a>,
    /// The caller's extensions, which get whatever later middleware adds.
    extensions: Mutex<&'e mut Extensions>,
    is_watched: bool,
}

impl<'c> Service<Request<Body>> for &'c Chain<'_, '_> {
    type Response = Response<Body>;
    type Error = BoxError;
    type Future = Pin<Box<dyn Future<Output = Result<Response<Body>, BoxError>> + Send + 'c>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        Box::pin(self.send(request))
    }
}

impl Chain<'_, '_> {
    async fn send(&self, request: Request<Body>) -> Result<Response<Body>, BoxError> {
        let (head, mut body) = request.into_parts();
        let mut request = copy(&self.template);
        // An `on_request` hook may have changed any of these.
        if head.uri != self.uri {
            let url = Url::parse(&head.uri.to_string())?;
            *request.url_mut() = self.moved_url.get_or_init(|| url).clone();
        }
        *request.method_mut() = head.method;
        *request.version_mut() = head.version;
        *request.headers_mut() = head.headers;

        // Bytes stay bytes, since reqwest follows no 307 or 308 with a stream.
        let mut was_read = None;
        if !self.is_watched && body.as_bytes().is_none() && !body.is_end_stream() {
            let was_read = was_read.insert(Arc::<AtomicBool>::default()).clone();
            body = Body::wrap(NotingReads { body, was_read });
        }
        *request.body_mut() = self.has_body.then_some(body);

        let mut extensions = head.extensions;
        let sending = self.next.clone().run(request, &mut extensions);
        let (result, saw_redirect) = match self.is_watched {
            true => watching_redirects(sending).await,
            false => (sending.await, false),
        };
        self.pass_back(extensions);

        match result {
            Ok(response) => {
                let is_elsewhere = !self.is_watched && !self.is_own(response.url());
                Ok(attempt_response(response, saw_redirect || is_elsewhere))
            }
            Err(reqwest_middleware::Error::Reqwest(error)) => {
                // No server answers with a redirect before hyper has begun to read the body.
                let is_unread = was_read.is_some_and(|was_read| !was_read.load(Relaxed));
                let is_first_hop = if self.is_watched {
                    !saw_redirect
                } else {
                    is_unread
                };
                // A later middleware may pass on the error of a call of its own.
                let is_own = error.url().is_none_or(|url| self.is_own(url));
                Err(attempt_error(error, !(is_first_hop && is_own)))
            }
            Err(error) => Err(MiddlewareError(error).into()),
        }
    }

    fn url(&self) -> &Url {
        self.moved_url.get().unwrap_or(self.template.url())
    }

    fn is_own(&self, url: &Url) -> bool {
        without_fragment(url) == without_fragment(self.url())
    }

    /// Shows the middleware before ours what later ones have added, but not what is this call's own.
    fn pass_back(&self, mut added: Extensions) {
        if added.is_empty() {
            return;
        }
        added.remove::<Account>();
        added.remove::<Deadline>();
        added.remove::<IdempotencyKey>();
        added.remove::<Policy>();
        added.remove::<Repeatable>();
        added.remove::<Resend>();
        let callers = self.extensions.lock();
        callers
            .unwrap_or_else(PoisonError::into_inner)
            .extend(added);
    }
}

/// A fragment is never sent.
fn without_fragment(url: &Url) -> Option<&str> {
    url.as_str().split('#').next()
}

struct NotingReads {
    body: Body,
    was_read: Arc<AtomicBool>,
}

impl HttpBody for NotingReads {
    type Data = Bytes;
    type Error = reqwest::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<reqwest::Result<Frame<Bytes>>>> {
        self.was_read.store(true, Relaxed);
        Pin::new(&mut self.body).poll_frame(cx)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

/// The error of a later middleware. reqwest-middleware's own `source` would skip it.
struct MiddlewareError(reqwest_middleware::Error);

impl fmt::Display for MiddlewareError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a middleware failed")
    }
}

impl fmt::Debug for MiddlewareError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("MiddlewareError").finish_non_exhaustive()
    }
}

impl StdError for MiddlewareError {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        match &self.0 {
            reqwest_middleware::Error::Middleware(error) => Some(error.as_ref()),
            reqwest_middleware::Error::Reqwest(error) => Some(error),
        }
    }
}

/// The error that the caller gets. `is_timeout` and `is_connect` are false for all but a
/// `reqwest::Error`, so those two kinds go inside one.
fn final_error(error: Error, mut url: Url) -> reqwest_middleware::Error {
    let error = match error.kind() {
        kind if kind.is_timeout() => error.with_timed_out_source(),
        ErrorKind::Connect => error,
        _ => return reqwest_middleware::Error::middleware(Holder(error)),
    };
    // reqwest has no constructor for its error, but it wraps that of a body.
    let mut body = Body::wrap(Failing(Some(error)));
    cut_to_origin(&mut url);
    match Pin::new(&mut body).poll_frame(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(Some(Err(error))) => error.with_url(url).into(),
        _ => unreachable!("the body fails on its first poll"),
    }
}

struct Failing(Option<Error>);

impl HttpBody for Failing {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Error>>> {
        Poll::Ready(self.0.take().map(Err))
    }
}

/// Keeps our error in the chain of sources, which starts beneath the error that
/// reqwest-middleware is given.
#[derive(Debug)]
struct Holder(Error);

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl StdError for Holder {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        Some(&self.0)
    }
}
