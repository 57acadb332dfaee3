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
    time::Duration,
};

use bytes::Bytes;
use http::{Extensions, Request, Response, Uri, request::Parts};
use http_body::{Body as HttpBody, Frame, SizeHint};
use reqwest::{Body, ClientBuilder, Url, redirect};
use reqwest_middleware::{ClientWithMiddleware, Middleware, Next};
use tower::{BoxError, Service};

use super::reqwest::{
    attempt_error, attempt_response, cut_to_origin, final_response, redirect_between,
    watched_client, watching_redirects,
};
use crate::{
    call::{CallFuture, Readiness},
    classify::{ErrorKind, PerhapsSent, Redirect},
    layer::RetryLayer,
    policy::{Account, Deadline, IdempotencyKey, Policy, Repeatable, Resend},
    report::Error,
};

impl RetryLayer {
    /// Makes a reqwest client that retries. This is the best way to use the layer with reqwest.
    ///
    /// reqwest's own retries are turned off, and the layer sees each redirect. So it knows that a
    /// POST which could not connect was not sent, and retries it. `redirects` replaces any policy
    /// that was set on `builder`. A connect that takes 30 s fails, and is retried.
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
impl Middleware for RetryLayer {
    fn handle<'l: 'a, 'e: 'a, 'n: 'a, 'a>(
        &'l self,
        request: reqwest::Request,
        extensions: &'e mut Extensions,
        next: Next<'n>,
    ) -> BoxFuture<'a, reqwest_middleware::Result<reqwest::Response>> {
        call(self, false, request, extensions, next)
    }
}

/// The layer, on a client whose redirects it watches.
struct Watching(RetryLayer);

impl Middleware for Watching {
    fn handle<'l: 'a, 'e: 'a, 'n: 'a, 'a>(
        &'l self,
        request: reqwest::Request,
        extensions: &'e mut Extensions,
        next: Next<'n>,
    ) -> BoxFuture<'a, reqwest_middleware::Result<reqwest::Response>> {
        call(&self.0, true, request, extensions, next)
    }
}

type BoxFuture<'a, T> = Pin<Box<dyn Future<Output = T> + Send + 'a>>;

fn call<'a>(
    layer: &'a RetryLayer,
    is_watched: bool,
    request: reqwest::Request,
    extensions: &'a mut Extensions,
    next: Next<'a>,
) -> BoxFuture<'a, reqwest_middleware::Result<reqwest::Response>> {
    let (url, timeout) = (request.url().clone(), request.timeout().copied());
    let has_body = request.body().is_some();
    let request = Request::try_from(request);
    Box::pin(async move {
        let mut request = request.map_err(reqwest::Error::without_url)?;
        // reqwest keeps the timeout among a request's own extensions.
        let own = request.extensions();
        let chain = Chain {
            url,
            timeout,
            own_extensions: (own.len() > timeout.iter().len()).then(|| own.clone()),
            uri: layer
                .shared
                .rewrites_requests()
                .then(|| Box::new(request.uri().clone())),
            moved_url: OnceLock::new(),
            has_body,
            next,
            is_watched,
            extensions: {
                request.extensions_mut().extend(extensions.clone());
                Mutex::new(extensions)
            },
        };

        // The chain is only borrowed, so a response body cannot fetch a range through it.
        let ready = Readiness::Ready;
        let result = CallFuture::new(&layer.middleware, &chain, ready, request, |_, _| {}).await;
        let url = chain.moved_url.into_inner().map_or(chain.url, |url| *url);
        match result {
            Ok(response) => Ok(final_response(response, url)),
            Err(error) => Err(final_error(error, url)),
        }
    })
}

/// The middleware after ours, and the client, as a way to send one attempt.
struct Chain<'a> {
    /// Kept, since parsing it again would cost more than all the rest.
    url: Url,
    timeout: Option<Duration>,
    /// The extensions of a request that was made from an `http::Request`.
    own_extensions: Option<Extensions>,
    /// The URI as it came, if an `on_request` hook could change it, and the URL if one has.
    uri: Option<Box<Uri>>,
    moved_url: OnceLock<Box<Url>>,
    has_body: bool,
    next: Next<'a>,
    is_watched: bool,
    /// The caller's extensions, which get whatever later middleware adds.
    extensions: Mutex<&'a mut Extensions>,
}

impl<'c> Service<Request<Body>> for &'c Chain<'_> {
    type Response = Response<Body>;
    type Error = BoxError;
    type Future = BoxFuture<'c, Result<Response<Body>, BoxError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let (chain, (mut head, body)) = (*self, request.into_parts());
        let mut extensions = mem::take(&mut head.extensions);
        let built = chain.build(head, body);
        Box::pin(async move {
            let (request, was_read) = built?;
            let sending = chain.next.clone().run(request, &mut extensions);
            let (result, seen) = match chain.is_watched {
                true => watching_redirects(sending).await,
                false => (sending.await, Redirect::None),
            };
            chain.pass_back(extensions);
            chain.answer(result, seen, was_read)
        })
    }
}

type WasRead = Option<Arc<AtomicBool>>;

impl Chain<'_> {
    fn build(&self, head: Parts, mut body: Body) -> Result<(reqwest::Request, WasRead), BoxError> {
        if self.uri.as_ref().is_some_and(|uri| **uri != head.uri) {
            let url = Url::parse(&head.uri.to_string())?;
            self.moved_url.get_or_init(|| Box::new(url));
        }
        let mut request = reqwest::Request::new(head.method, self.url().clone());
        if let Some(extensions) = &self.own_extensions {
            let mut with_extensions = Request::try_from(request)?;
            *with_extensions.extensions_mut() = extensions.clone();
            request = with_extensions.try_into()?;
        } else if self.timeout.is_some() {
            *request.timeout_mut() = self.timeout;
        }
        *request.version_mut() = head.version;
        *request.headers_mut() = head.headers;

        // Bytes stay bytes, since reqwest follows no 307 or 308 with a stream.
        let mut was_read = None;
        if !self.is_watched && body.as_bytes().is_none() && !body.is_end_stream() {
            let was_read = was_read.insert(Arc::<AtomicBool>::default()).clone();
            body = Body::wrap(NotingReads { body, was_read });
        }
        *request.body_mut() = self.has_body.then_some(body);
        Ok((request, was_read))
    }

    fn answer(
        &self,
        result: reqwest_middleware::Result<reqwest::Response>,
        seen: Redirect,
        was_read: WasRead,
    ) -> Result<Response<Body>, BoxError> {
        match result {
            Ok(response) if self.is_watched || self.is_own(response.url()) => {
                Ok(attempt_response(response, seen))
            }
            Ok(response) => {
                let redirect = redirect_between(self.url(), response.url());
                Ok(attempt_response(response, redirect))
            }
            Err(reqwest_middleware::Error::Reqwest(error)) => {
                // No server answers with a redirect before hyper has begun to read the body.
                let is_unread = was_read.is_some_and(|was_read| !was_read.load(Relaxed));
                // A later middleware may pass on the error of a call of its own. reqwest names
                // the URL in each error of a request that it began to send.
                let is_own = (error.url()).map_or(error.is_builder(), |url| self.is_own(url));
                Err(match is_own && (self.is_watched || is_unread) {
                    true => attempt_error(error, seen),
                    false => attempt_error(error, seen.max(Redirect::Perhaps)),
                })
            }
            Err(error) => Err(Box::new(PerhapsSent {
                source: MiddlewareError(error).into(),
                left_origin: seen == Redirect::ToOtherOrigin,
            })),
        }
    }

    fn url(&self) -> &Url {
        self.moved_url.get().map_or(&self.url, |url| url)
    }

    fn is_own(&self, url: &Url) -> bool {
        url == self.url() || without_fragment(url) == without_fragment(self.url())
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
