//! Puts a reqwest client under the layer, and reqwest's own types on top of it.

use std::{
    cell::Cell,
    fmt, mem,
    pin::Pin,
    task::{Context, Poll, Waker},
};

use bytes::Bytes;
use http::{Extensions, Request, Response, response};
use http_body::Body as _;
use http_body_util::BodyExt;
use reqwest::{Body, Client, ClientBuilder, RequestBuilder, ResponseBuilderExt, Url, redirect};
use tower::{BoxError, Service, util::MapFutureLayer};
use tower_http::follow_redirect::RequestUri;

use super::{Retry, connect::LimitedConnect};
use crate::{
    body::{Replay, ReplayBody},
    classify::{FirstHop, PerhapsSent, Redirect},
    report::Error,
};

tokio::task_local! {
    /// reqwest runs its redirect policy inside the request's future, which is how an attempt
    /// learns of a hop that left no other trace.
    static REDIRECTED: Cell<Redirect>;
}

/// A reqwest client as the innermost service of a stack. Send through it with [`Retry::send`].
///
/// ```no_run
/// use reqwest::{Client, redirect::Policy};
/// use tower::ServiceBuilder;
/// use tower_http_retry::{ReqwestService, RetryLayer};
///
/// # async fn run() -> Result<(), Box<dyn std::error::Error>> {
/// let transport = ReqwestService::new(Client::builder(), Policy::default())?;
/// let http = transport.client().clone();
/// let retry = ServiceBuilder::new().layer(RetryLayer::new()).service(transport);
///
/// let response = retry.send(http.get("https://api.example.com/orders")).await?;
/// println!("{}", response.text().await?);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct ReqwestService(Client);

impl ReqwestService {
    /// Builds the client, with reqwest's own retries off so that attempts do not multiply.
    ///
    /// `redirects` replaces any policy set on `builder`. The service has to see each redirect:
    /// after one, a refused connection no longer shows that the request had no effect. A connect
    /// that takes 30 s fails, and is retried.
    pub fn new(builder: ClientBuilder, redirects: redirect::Policy) -> reqwest::Result<Self> {
        watched_client(builder, redirects).map(Self)
    }

    /// The client, to make request builders with. Their own `send` goes around the layer.
    pub fn client(&self) -> &Client {
        &self.0
    }
}

impl fmt::Debug for ReqwestService {
    // The client's own `Debug` lists its default headers.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ReqwestService").finish_non_exhaustive()
    }
}

impl Service<Request<Body>> for ReqwestService {
    type Response = Response<Body>;
    type Error = BoxError;
    // Boxed because reqwest's future has no public name.
    type Future = Pin<Box<dyn Future<Output = Result<Response<Body>, BoxError>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let sending = request.try_into().map(|request| self.0.execute(request));
        Box::pin(async move {
            match watching_redirects(async { sending?.await }).await {
                (Ok(response), redirected) => {
                    let url = response.url().clone();
                    let mut response = attempt_response(response, redirected);
                    set_url(response.extensions_mut(), url);
                    Ok(response)
                }
                (Err(error), redirected) => Err(attempt_error(error, redirected)),
            }
        })
    }
}

/// A client that makes no retries of its own, whose redirects [`watching_redirects`] sees, and
/// whose connects cannot hang.
pub(super) fn watched_client(
    builder: ClientBuilder,
    redirects: redirect::Policy,
) -> reqwest::Result<Client> {
    let watched = redirect::Policy::custom(move |attempt| {
        let hop = attempt
            .previous()
            .first()
            .map_or(Redirect::Perhaps, |first| {
                redirect_between(first, attempt.url())
            });
        let _ = REDIRECTED.try_with(|seen| seen.set(seen.get().max(hop)));
        redirects.redirect(attempt)
    });
    builder
        .retry(reqwest::retry::never())
        .redirect(watched)
        .connector_layer(MapFutureLayer::new(LimitedConnect::new))
        .build()
}

pub(super) fn redirect_between(first: &Url, later: &Url) -> Redirect {
    match first.origin() == later.origin() {
        true => Redirect::Perhaps,
        false => Redirect::ToOtherOrigin,
    }
}

/// The future's output, and whether a [`watched_client`] met a redirect on the way to it.
pub(super) async fn watching_redirects<F: Future>(future: F) -> (F::Output, Redirect) {
    let watching = async { (future.await, REDIRECTED.with(Cell::get)) };
    REDIRECTED.scope(Cell::new(Redirect::None), watching).await
}

/// Keeps the response's URL, and says whether it came from a later hop.
pub(super) fn attempt_response(response: reqwest::Response, redirect: Redirect) -> Response<Body> {
    let url = (redirect != Redirect::None).then(|| response.url().clone());
    let mut response = Response::from(response);
    // reqwest puts this on every response, where it would read as a redirect.
    response.extensions_mut().remove::<RequestUri>();
    if let Some(url) = url {
        set_url(response.extensions_mut(), url);
        response.extensions_mut().insert(redirect);
    }
    response
}

/// Takes the secrets out of an attempt's error, and notes which hop it may be of.
pub(super) fn attempt_error(mut error: reqwest::Error, redirect: Redirect) -> BoxError {
    // The origin stays, since a builder error without any URL is taken to be one that sent nothing.
    if let Some(url) = error.url_mut() {
        cut_to_origin(url);
    }
    match redirect {
        Redirect::None => FirstHop(error).into(),
        _ => Box::new(PerhapsSent {
            source: error.into(),
            left_origin: redirect == Redirect::ToOtherOrigin,
        }),
    }
}

pub(super) fn cut_to_origin(url: &mut Url) {
    let _ = (url.set_username(""), url.set_password(None));
    url.set_path("");
    url.set_query(None);
    url.set_fragment(None);
}

/// The response that the caller gets, for a request to `url`.
pub(super) fn final_response<R>(mut response: Response<R>, url: Url) -> reqwest::Response
where
    R: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + Sync + 'static,
{
    // Without a redirect this is the true URL, down to the fragment that `http` drops.
    if response.extensions().get::<Redirect>().is_none() {
        set_url(response.extensions_mut(), url);
    }
    response.map(Body::wrap).into()
}

/// reqwest keeps a response's URL in an extension that only its builder trait can make.
fn set_url(extensions: &mut Extensions, url: Url) {
    let swap = |builder: &mut response::Builder, extensions: &mut Extensions| {
        if let Some(own) = builder.extensions_mut() {
            mem::swap(own, extensions);
        }
    };
    let mut builder = Response::builder();
    swap(&mut builder, extensions);
    swap(&mut builder.url(url), extensions);
}

impl<S, R> Retry<S>
where
    S: Service<Request<Body>, Response = Response<R>> + Clone + Send + 'static,
    R: http_body::Body<Error: Into<BoxError>> + Send + Sync + 'static,
    S::Error: Into<BoxError>,
    S::Future: Send + 'static,
{
    /// Sends what a reqwest request builder makes, through a stack that ends in a
    /// [`ReqwestService`]. Any [`Report`](crate::Report) is in the response's extensions.
    ///
    /// The request goes out on the service's client, with that client's settings and default
    /// headers, whichever client made the builder.
    pub fn send(
        &self,
        request: RequestBuilder,
    ) -> impl Future<Output = Result<reqwest::Response, Error>> + Send + use<S, R> {
        self.send_with(request, Extensions::new())
    }

    /// Like [`send`](Self::send), with request extensions such as a [`Deadline`](crate::Deadline),
    /// which reqwest's builder has no way to set.
    pub fn send_with(
        &self,
        request: RequestBuilder,
        extensions: Extensions,
    ) -> impl Future<Output = Result<reqwest::Response, Error>> + Send + use<S, R> {
        let service = self.clone();
        let built = request.build().and_then(|request| {
            let url = request.url().clone();
            Ok((url, Request::try_from(request)?))
        });
        async move {
            let (url, mut request) =
                built.map_err(|error| Error::before_call(error.without_url().into()))?;
            request.extensions_mut().extend(extensions);
            Ok(final_response(service.oneshot(request).await?, url))
        }
    }
}

impl ReplayBody for Body {
    fn into_replay(mut self) -> Replay<Self> {
        if self.as_bytes().is_none() {
            return Replay::record(self.map_err(BoxError::from), Self::wrap);
        }
        // Bytes stay bytes, since reqwest follows no 307 or 308 with a stream. Polling is the one
        // way to get them out without a copy.
        let mut cx = Context::from_waker(Waker::noop());
        let bytes = match Pin::new(&mut self).poll_frame(&mut cx) {
            Poll::Ready(Some(Ok(frame))) => frame.into_data().unwrap_or_default(),
            _ => Bytes::new(),
        };
        Replay::from_bytes(bytes, Self::from)
    }
}
