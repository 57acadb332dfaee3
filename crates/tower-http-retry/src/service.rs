use std::{
    fmt, mem,
    sync::Arc,
    task::{Context, Poll, ready},
};

use http::{Request, Response};
use http_body::Body;
use tower::{BoxError, Service, ServiceExt};

use crate::{
    Error, ReplayBody, ResponseBody, ResponseFuture,
    attempt::Start,
    shared::{Lanes, Vacancy},
};

/// The service that [`RetryLayer`](crate::RetryLayer) makes.
///
/// It is a [`Service`] if the inner one is `Clone + Send`, and the request's body is a
/// [`ReplayBody`]. If the compiler only says that bounds are not satisfied, try
/// [`oneshot`](Self::oneshot), whose error names the cause.
///
/// It must be called inside a tokio runtime with time enabled.
pub struct Retry<S> {
    inner: S,
    lanes: Arc<Lanes>,
    /// What `poll_ready` secured for the next call.
    start: Start,
    vacancy: Option<Vacancy>,
}

impl<S> Retry<S> {
    pub(crate) fn new(inner: S, lanes: Arc<Lanes>) -> Self {
        Self {
            inner,
            lanes,
            start: Start::Queued(None),
            vacancy: None,
        }
    }

    /// The inner service.
    pub fn get_ref(&self) -> &S {
        &self.inner
    }

    /// The inner service, to change.
    pub fn get_mut(&mut self) -> &mut S {
        // The caller may use up its readiness, so the next call checks again.
        self.start = Start::Queued(None);
        &mut self.inner
    }

    /// Gives up the retries, and returns the inner service.
    pub fn into_inner(self) -> S {
        self.inner
    }

    /// Waits until the service is ready, and calls it once.
    ///
    /// This is [`ServiceExt::oneshot`], but its future is known to be `Send`. The compiler cannot
    /// always prove that of tower's inside `tokio::spawn`, over a service that fails with
    /// [`BoxError`].
    pub fn oneshot<B, R>(
        self,
        request: Request<B>,
    ) -> impl Future<Output = Result<Response<ResponseBody<R>>, Error>> + Send
    where
        S: Service<Request<B>, Response = Response<R>> + Clone + Send + 'static,
        S::Error: Into<BoxError>,
        S::Future: Send + 'static,
        B: ReplayBody,
        R: Body + Send + 'static,
        R::Error: Into<BoxError>,
    {
        ServiceExt::oneshot(self, request)
    }
}

impl<S, B, R> Service<Request<B>> for Retry<S>
where
    S: Service<Request<B>, Response = Response<R>> + Clone + Send + 'static,
    S::Error: Into<BoxError>,
    S::Future: Send + 'static,
    B: ReplayBody,
    R: Body + Send + 'static,
    R::Error: Into<BoxError>,
{
    type Response = Response<ResponseBody<R>>;
    type Error = Error;
    type Future = ResponseFuture<S, B, S::Future, R>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        if let Poll::Ready(result) = self.inner.poll_ready(cx) {
            self.vacancy = None;
            result.map_err(|error| Error::before_call(error.into()))?;
            self.start = Start::Ready;
            return Poll::Ready(Ok(()));
        }
        let shared = &self.lanes.shared;
        if shared.settings.max_queued == 0 {
            return Poll::Pending;
        }
        if !matches!(self.start, Start::Queued(Some(_))) {
            let place = shared.queue.poll_place(&mut self.vacancy, cx);
            if place.is_pending() {
                // The polled instance is in line for a permit, which an idle handle would keep.
                self.inner = self.inner.clone();
                self.start = Start::Queued(None);
            }
            self.start = Start::Queued(Some(ready!(place)));
        }
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        // The polled instance holds the permit, or the place in line for one.
        let fresh = self.inner.clone();
        let polled = mem::replace(&mut self.inner, fresh);
        let start = mem::replace(&mut self.start, Start::Queued(None));
        ResponseFuture::new(self.lanes.for_this_thread(), polled, request, start)
    }
}

impl<S: Clone> Clone for Retry<S> {
    fn clone(&self) -> Self {
        Self::new(self.inner.clone(), self.lanes.clone())
    }
}

impl<S> fmt::Debug for Retry<S> {
    // The inner service may print credentials.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Retry")
            .field("settings", &self.lanes.shared.settings)
            .finish_non_exhaustive()
    }
}
