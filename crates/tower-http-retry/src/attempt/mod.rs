//! The second stage, and the future that drives all of them.
//!
//! A call goes round these states. A healthy one is sent at once, and ends in `Sending`.
//!
//! ```text
//! Queued → Sending → Reading → Verifying → Sleeping → Reclaiming → Gated → Queued
//! ```
//!
//! Each step is a method of [`Call`] that returns the next state. [`send`] has the steps up to the
//! inner `call`, [`land`] those that take an attempt's outcome to [`judge`], and [`wait`] those
//! between attempts. Any of them may go to `Stopped`, where [`finish`] makes the result.

mod call;
mod finish;
mod flights;
mod hedge;
mod history;
mod judge;
mod land;
mod resume;
mod send;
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

use self::{call::Call, flights::Flights, land::Reading, send::Clearance, wait::Gated};
use crate::{
    Error, ReplayBody, ResponseBody, StopReason,
    settings::VerifyFuture,
    shared::{Lane, Place},
    time::{Timer, When},
};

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
        // Boxed, with the request's head, so that the future is cheap to move.
        call: Option<Box<Call<S, B, R>>>,
        state: State<R>,
        #[pin]
        flights: Flights<F>,
        #[pin]
        timer: Timer,
    }

    impl<S, B, F, R> PinnedDrop for ResponseFuture<S, B, F, R> {
        fn drop(this: Pin<&mut Self>) {
            let this = this.project();
            if let Some(call) = this.call {
                call.cancel(this.state, this.flights);
            }
        }
    }
}

/// What a call is waiting for. What a healthy call never needs is boxed, to keep its future small.
enum State<R> {
    /// The inner service to be ready.
    Queued {
        clearance: Clearance,
        _place: Option<Place>,
    },
    /// The first poll. Most inner futures send nothing until then, and must not if it comes late.
    Unpolled {
        alarm: When,
    },
    /// An attempt to end, or the alarm: a time limit, or the moment to hedge.
    Sending {
        alarm: When,
    },
    /// The start of a response's body, to classify it.
    Reading {
        reading: Option<Box<Reading<R>>>,
    },
    /// The `verify` hook.
    Verifying {
        verdict: VerifyFuture,
    },
    /// The backoff or the server's hint to pass. A pacer cuts the jitter on a hint short.
    Sleeping {
        until: When,
        if_paced: When,
    },
    /// The last attempt to let go of the request body.
    Reclaiming {
        until: When,
    },
    /// The budget or the pacer.
    Gated {
        gated: Box<Gated>,
    },
    Stopped {
        reason: StopReason,
    },
}

impl<R> From<StopReason> for State<R> {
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
        lane.count_call();
        let now = Instant::now();
        let (mut head, body) = request.into_parts();
        let mut call = Call::new(lane, inner, &mut head, body, now);
        let clearance = Clearance::NotAsked;
        let state = match start {
            Start::Queued(_place) => State::Queued { clearance, _place },
            Start::Ready => match call.begin_attempt(&mut head, clearance, now) {
                Ok((body, sent, alarm)) => {
                    let future = call.inner.call(Request::from_parts(head, body));
                    return Self::at(call, State::Unpolled { alarm }, Flights::one(future, sent));
                }
                Err(state) => state,
            },
        };
        Self::at(call, state, Flights::none())
    }

    #[inline]
    fn at(call: Box<Call<S, B, R>>, state: State<R>, flights: Flights<F>) -> Self {
        Self {
            call: Some(call),
            state,
            flights,
            timer: Timer::default(),
        }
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
        let mut this = self.project();
        let call = this.call.as_mut().expect("polled after completion");
        let mut result = loop {
            let (mut flights, timer) = (this.flights.as_mut(), this.timer.as_mut());
            *this.state = match this.state {
                State::Unpolled { .. } if call.is_past_deadline() => call.answer_alarm(flights, cx),
                State::Unpolled { alarm } => State::Sending { alarm: *alarm },
                State::Sending { alarm } => match flights.as_mut().poll_next(cx) {
                    Poll::Ready((sent, Ok(response))) if call.is_healthy(&response) => {
                        call.observe_success(sent, response.headers());
                        break Ok(response.map(ResponseBody::new));
                    }
                    Poll::Ready((sent, result)) => call.land(sent, result, flights),
                    Poll::Pending => {
                        ready!(timer.poll_until(*alarm, cx));
                        call.answer_alarm(flights, cx)
                    }
                },
                State::Queued { clearance, .. } => {
                    ready!(call.poll_queued(clearance, flights, timer, cx))
                }
                State::Reading { reading } => ready!(call.poll_reading(reading, timer, cx)),
                State::Verifying { verdict } => ready!(call.poll_verifying(verdict, timer, cx)),
                State::Sleeping { until, if_paced } => {
                    ready!(call.poll_sleeping(*until, *if_paced, timer, cx))
                }
                State::Reclaiming { until } => ready!(call.poll_reclaiming(*until, timer, cx)),
                State::Gated { gated } => ready!(call.poll_gated(gated, timer, cx)),
                State::Stopped { reason } => break call.finish(*reason),
            };
        };

        // A caller may keep a finished future, so it lets go of everything now.
        this.timer.disarm();
        if let Ok(response) = &mut result {
            resume::attach_to_body(response, this.call);
        }
        *this.call = None;
        Poll::Ready(result)
    }
}

impl<S, B, F, R> fmt::Debug for ResponseFuture<S, B, F, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}
