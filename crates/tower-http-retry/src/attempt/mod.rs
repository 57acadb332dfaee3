//! The second stage, and the future that drives all of them.
//!
//! A call goes round these states. A healthy one is born in `Sending` and ends there.
//!
//! ```text
//! Queued → Sending → Reading → Verifying → Sleeping → Reclaiming → Gated → Queued
//! ```
//!
//! Each step is a method of [`Call`] that returns the next state: [`send`] has the steps up to the
//! inner `call`, [`land`] those that take an attempt's outcome, and [`wait`] those between
//! attempts. Any of them may go to `Stopped`, where [`finish`] makes the result.

mod call;
mod finish;
mod flights;
mod history;
mod land;
mod resume;
mod send;
mod timer;
mod wait;

use std::{
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use http::{Request, Response};
use http_body::Body;
use pin_project_lite::pin_project;
use tokio::time::Instant;
use tower::{BoxError, Service};

use self::{
    call::Call,
    flights::Flights,
    land::{Landed, Reading},
    send::Leave,
    timer::Timer,
    wait::Gated,
};
use crate::{
    Error, ReplayBody, ResponseBody, StopReason,
    settings::VerifyFuture,
    shared::{Lane, Place},
    time::When,
};

type CallResult<R> = Result<Response<ResponseBody<R>>, Error>;

/// How the inner service stood when a call was admitted.
pub(crate) enum Start {
    Ready,
    /// The call has to wait for it.
    Queued(Option<Place>),
}

pin_project! {
    /// The future of [`Retry`](crate::Retry). Dropping it stops the call.
    ///
    /// `F` is the inner service's future, and `R` its response body.
    // No bounds here: they would keep the compiler from proving this `Send` in `tokio::spawn`.
    pub struct ResponseFuture<S, B, F, R> {
        call: Option<Call<S, B, R>>,
        #[pin]
        state: State<F, R>,
        #[pin]
        timer: Timer,
    }

    impl<S, B, F, R> PinnedDrop for ResponseFuture<S, B, F, R> {
        fn drop(this: Pin<&mut Self>) {
            let this = this.project();
            if let Some(call) = this.call {
                call.cancel(this.state);
            }
        }
    }
}

pin_project! {
    // What a healthy call never needs is boxed, to keep its future small.
    #[project = StateProj]
    enum State<F, R> {
        // For the inner service to be ready.
        Queued { leave: Leave, place: Option<Place> },
        Sending { #[pin] flights: Flights<F> },
        // The start of a response's body, to classify it.
        Reading { reading: Option<Box<Reading<R>>> },
        Verifying { verdict: VerifyFuture },
        // Through the backoff or the server's hint. A pacer cuts the jitter on a hint short.
        Sleeping { until: When, if_paced: When },
        // For the last attempt to let go of the request body.
        Reclaiming { until: When },
        // For the budget or the pacer.
        Gated { gated: Box<Gated> },
        Stopped { reason: StopReason },
    }
}

impl<F, R> From<StopReason> for State<F, R> {
    fn from(reason: StopReason) -> Self {
        Self::Stopped { reason }
    }
}

/// The bounds of [`Retry`](crate::Retry)'s `Service` impl, under one name for the steps.
trait Inner<B, R>:
    Service<Request<B>, Response = Response<R>, Error: Into<BoxError>, Future: Send + 'static>
    + Clone
    + Send
    + 'static
{
}

impl<S, B, R> Inner<B, R> for S
where
    S: Service<Request<B>, Response = Response<R>> + Clone + Send + 'static,
    S::Error: Into<BoxError>,
    S::Future: Send + 'static,
{
}

trait InnerBody: Body<Error: Into<BoxError>> + Send + 'static {}

impl<R: Body<Error: Into<BoxError>> + Send + 'static> InnerBody for R {}

impl<S, B, F, R> ResponseFuture<S, B, F, R>
where
    S: Service<Request<B>, Response = Response<R>, Future = F> + Clone + Send + 'static,
    S::Error: Into<BoxError>,
    F: Future<Output = Result<Response<R>, S::Error>> + Send + 'static,
    B: ReplayBody,
    R: Body + Send + 'static,
    R::Error: Into<BoxError>,
{
    #[inline]
    pub(crate) fn new(lane: Arc<Lane>, inner: S, request: Request<B>, start: Start) -> Self {
        let now = Instant::now();
        let (mut head, body) = request.into_parts();
        let mut call = Call::new(lane, inner, &mut head, body, now);
        let leave = Leave::NotAsked;
        let state = match start {
            Start::Ready => call.send(Some(head), leave, now),
            Start::Queued(place) => State::Queued { leave, place },
        };
        Self::at(call, state)
    }

    #[inline]
    fn at(call: Call<S, B, R>, state: State<F, R>) -> Self {
        Self {
            call: Some(call),
            state,
            timer: Timer::default(),
        }
    }

    /// Drives the call to its result, and gives the number of its attempts too.
    #[inline]
    fn poll_call(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<(CallResult<R>, u32)> {
        let mut this = self.project();
        let call = this.call.as_mut().expect("polled after completion");
        let mut result = loop {
            let timer = this.timer.as_mut();
            let next = match this.state.as_mut().project() {
                StateProj::Queued { leave, .. } => ready!(call.poll_queued(leave, timer, cx)),
                StateProj::Sending { flights } => {
                    match ready!(call.poll_flights(flights, timer, cx)) {
                        Landed::Healthy(response) => break Ok(response.map(ResponseBody::new)),
                        Landed::Next(state) => state,
                    }
                }
                StateProj::Reading { reading } => ready!(call.poll_reading(reading, timer, cx)),
                StateProj::Verifying { verdict } => ready!(call.poll_verifying(verdict, timer, cx)),
                StateProj::Sleeping { until, if_paced } => {
                    ready!(call.poll_sleeping(*until, *if_paced, timer, cx))
                }
                StateProj::Reclaiming { until } => ready!(call.poll_reclaiming(*until, timer, cx)),
                StateProj::Gated { gated } => ready!(call.poll_gated(gated, timer, cx)),
                StateProj::Stopped { reason } => break call.finish(*reason),
            };
            this.state.set(next);
        };

        // A caller may keep a finished future, so it lets go of everything now.
        let attempts = call.attempts;
        this.state.set(StopReason::Succeeded.into());
        this.timer.set(Timer::default());
        if let Ok(response) = &mut result {
            resume::equip(response, this.call);
        }
        *this.call = None;
        Poll::Ready((result, attempts))
    }
}

impl<S, B, F, R> Future for ResponseFuture<S, B, F, R>
where
    S: Service<Request<B>, Response = Response<R>, Future = F> + Clone + Send + 'static,
    S::Error: Into<BoxError>,
    F: Future<Output = Result<Response<R>, S::Error>> + Send + 'static,
    B: ReplayBody,
    R: Body + Send + 'static,
    R::Error: Into<BoxError>,
{
    type Output = Result<Response<ResponseBody<R>>, Error>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.poll_call(cx).map(|(result, _)| result)
    }
}

impl<S, B, F, R> fmt::Debug for ResponseFuture<S, B, F, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}
