//! The steps that take an attempt's outcome and have it classified.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
    time::{Duration, SystemTime},
};

use http::{Response, StatusCode, header::CONTENT_TYPE};
use tokio::time::Instant;
use tower::BoxError;

use super::{
    Inner, InnerBody, State,
    call::Call,
    flights::{Flights, Sent},
    history::Last,
    timer::Timer,
};
use crate::{
    Attempt, Error, ErrorKind, Outcome, ReplayBody, Report, Seen,
    adapters::{self, Redirected},
    body::{self, Held},
    classify::{self, Class, Finding, Reply},
    control::Signal,
    decide,
    hooks::HeadOrError,
    report::events,
    time::When,
};

/// How much of a failed response is read, and for how long. That frees its connection for reuse,
/// and is enough for any error document.
const PEEK_BYTES: usize = 64 << 10;
const PEEK_TIME: Duration = Duration::from_secs(1);

/// What a tonic server answers when the `grpc-timeout` runs out.
const GRPC_CANCELLED: u8 = 1;

pub(super) enum Landed<F, R> {
    /// A first-try success that nobody wants a closer look at.
    Healthy(Response<R>),
    Next(State<F, R>),
}

pub(super) struct Reading<R> {
    pub(super) sent: Sent,
    response: Response<Held<R>>,
    received: Instant,
    purpose: Purpose,
}

#[derive(Clone, Copy)]
enum Purpose {
    /// To classify a failure. Whatever comes of it, the response stands.
    Peek,
    /// For `buffer_response`, with its limit. A failure to read is a failure of the attempt.
    Buffer(usize),
}

impl<S: Inner<B, R>, B: ReplayBody, R: InnerBody> Call<S, B, R> {
    #[inline]
    pub(super) fn poll_flights(
        &mut self,
        mut flights: Pin<&mut Flights<S::Future>>,
        mut timer: Pin<&mut Timer>,
        cx: &mut Context<'_>,
    ) -> Poll<Landed<S::Future, R>> {
        // While its twin is out, a failure is only noted: the first good answer wins.
        while let Some(oldest) = flights.oldest() {
            if let Poll::Ready((sent, result)) = flights.as_mut().poll_next(cx) {
                let now = Instant::now();
                match result {
                    Ok(response) if flights.oldest().is_none() || self.looks_good(&response) => {
                        self.abandon(flights, now);
                        return Poll::Ready(self.take_response(sent, response, now));
                    }
                    Ok(response) => {
                        self.judge_response(sent, response.map(Held::new), now, now);
                        self.history().last = None;
                    }
                    Err(error) => self.judge_error(sent, error.into(), now),
                }
                continue;
            }

            let timeout = When::after(oldest, self.lane.settings.attempt_timeout);
            let wake = self.end().min(timeout).min(flights.hedge_at());
            ready!(timer.as_mut().poll_until(wake, cx));
            let now = Instant::now();
            if timeout.min(self.end()).has_passed(now) {
                if let Some(sent) = flights.as_mut().drop_oldest() {
                    self.judge_timeout(sent, now);
                }
            } else if flights.hedge_at().has_passed(now) {
                flights.as_mut().set_hedge(self.send_hedge(cx, now));
            }
        }
        Poll::Ready(Landed::Next(self.conclude(Instant::now())))
    }

    #[inline]
    fn take_response(
        &mut self,
        mut sent: Sent,
        response: Response<R>,
        now: Instant,
    ) -> Landed<S::Future, R> {
        let settings = &self.lane.settings;
        let looks_good = self.looks_good(&response);
        let is_watched = settings.retry_if.is_some() || settings.buffer_response.is_some();
        if looks_good && !is_watched && self.history.is_none() && !events::wants_every_call() {
            let took = now.saturating_duration_since(sent.at);
            let headers = response.headers();
            self.observe(&mut sent, Signal::Success { took, headers }, now);
            return Landed::Healthy(response);
        }

        let response = response.map(Held::new);
        let purpose = if looks_good {
            let is_wanted = !self.is_resume && !is_open_ended(&response);
            settings
                .buffer_response
                .filter(|_| is_wanted)
                .map(Purpose::Buffer)
        } else {
            let is_shown = settings.retry_if.is_some() && !is_open_ended(&response);
            (is_shown || classify::wants_body(&self.reply(&response, now))).then_some(Purpose::Peek)
        };
        Landed::Next(match purpose {
            Some(purpose) => State::Reading {
                reading: Some(Box::new(Reading {
                    sent,
                    response,
                    received: now,
                    purpose,
                })),
            },
            None => {
                self.judge_response(sent, response, now, now);
                self.conclude(now)
            }
        })
    }

    pub(super) fn poll_reading(
        &mut self,
        slot: &mut Option<Box<Reading<R>>>,
        timer: Pin<&mut Timer>,
        cx: &mut Context<'_>,
    ) -> Poll<State<S::Future, R>> {
        let reading = slot.as_mut().expect("taken only as the state ends");
        let (limit, until) = match reading.purpose {
            Purpose::Peek => (PEEK_BYTES, When::after(reading.received, PEEK_TIME)),
            Purpose::Buffer(limit) => (
                limit,
                When::after(reading.sent.at, self.lane.settings.attempt_timeout),
            ),
        };
        let is_slow = reading
            .response
            .body_mut()
            .poll_read(limit, cx)
            .is_pending();
        if is_slow {
            ready!(timer.poll_until(until.min(self.end()), cx));
        }

        let now = Instant::now();
        let Reading {
            sent,
            mut response,
            received,
            purpose,
        } = *slot.take().expect("seen above");
        match purpose {
            Purpose::Buffer(_) if is_slow => self.judge_timeout(sent, now),
            Purpose::Buffer(_) if let Some(error) = response.body_mut().take_error() => {
                // A head has come, whatever the error says of itself.
                let (_, finding) = classify::error(&error);
                let finding = Finding::perhaps_processed(finding.class);
                self.judge_failure(sent, ErrorKind::Transport, Some(error.into()), finding, now);
            }
            _ => self.judge_response(sent, response, received, now),
        }
        Poll::Ready(self.conclude(now))
    }

    #[inline]
    fn outcome<T>(&self, response: &Response<T>) -> Outcome {
        let is_grpc = self.is_grpc && response.status() == StatusCode::OK;
        let code = is_grpc
            .then(|| classify::grpc_status(response.headers()))
            .flatten();
        code.map_or(Outcome::Status(response.status()), Outcome::Grpc)
    }

    #[inline]
    fn looks_good<T>(&self, response: &Response<T>) -> bool {
        match self.outcome(response) {
            Outcome::Status(status) => status.as_u16() < 400,
            outcome => outcome == Outcome::Grpc(0),
        }
    }

    fn reply<'a>(&self, response: &'a Response<Held<R>>, now: Instant) -> Reply<'a> {
        Reply {
            status: response.status(),
            headers: response.headers(),
            body: response.body().read(),
            deduplicated: decide::key_retention(&self.head, &self.lane.settings).is_some(),
            grpc: self.is_grpc,
            patience: self.end().left(now),
            clock: SystemTime::now(),
        }
    }

    fn judge_response(
        &mut self,
        mut sent: Sent,
        response: Response<Held<R>>,
        received: Instant,
        now: Instant,
    ) {
        let outcome = self.outcome(&response);
        if outcome == Outcome::Grpc(GRPC_CANCELLED) && self.limits.deadline.has_passed(now) {
            return self.judge_timeout(sent, now);
        }
        let mut finding = if self.looks_good(&response) {
            Finding::perhaps_processed(Class::Success)
        } else {
            classify::response(&self.reply(&response, received))
        };
        if response.extensions().get::<Redirected>().is_some() {
            finding.processed = true;
            finding.invited = false;
        }
        if let Some(beneath) = response.extensions().get::<Report>() {
            finding.processed = beneath.may_have_applied();
        }

        let elapsed = received.saturating_duration_since(sent.at);
        let headers = response.headers();
        let signal = match finding.class {
            Class::Success => Signal::Success {
                took: elapsed,
                headers,
            },
            _ => signal(
                finding,
                (response.status() == StatusCode::GATEWAY_TIMEOUT).then_some(elapsed),
            ),
        };
        self.observe(&mut sent, signal, now);
        self.overrule(
            &mut finding,
            Ok((response.status(), headers)),
            response.body().read(),
        );

        let attempt = Attempt {
            number: sent.number,
            outcome,
            elapsed,
            connect_time: adapters::connect_time(response.extensions(), sent.at),
            wait: None,
        };
        let answered_in = received.saturating_duration_since(self.active_since(sent.at));
        let history = self.history();
        history.answered_in(answered_in);
        history.record(attempt, finding, Last::Response(response), received);
    }

    fn judge_error(&mut self, sent: Sent, error: BoxError, now: Instant) {
        let (kind, finding) = if self.upload.has_failed() {
            (
                ErrorKind::RequestBody,
                Finding::perhaps_processed(Class::Permanent),
            )
        } else if let Some(beneath) = Error::find(&*error) {
            let finding = Finding {
                processed: beneath.report().may_have_applied(),
                ..Finding::unprocessed(Class::Permanent)
            };
            (beneath.kind(), finding)
        } else {
            let (cause, mut finding) = classify::error(&*error);
            finding.processed |= self.upload.is_empty() && classify::is_go_away(&*error);
            (ErrorKind::of_cause(cause), finding)
        };
        self.judge_failure(sent, kind, Some(error), finding, now);
    }

    fn judge_timeout(&mut self, sent: Sent, now: Instant) {
        let finding = Finding::perhaps_processed(Class::Transient);
        self.judge_failure(sent, ErrorKind::AttemptTimeout, None, finding, now);
    }

    fn judge_failure(
        &mut self,
        mut sent: Sent,
        kind: ErrorKind,
        source: Option<BoxError>,
        mut finding: Finding,
        now: Instant,
    ) {
        // A layer beneath that enforces our deadline may be the first to notice that it has passed.
        let kind = match self.out_of_time(now) {
            Some(reason) if kind.is_timeout() => ErrorKind::of_stop(reason),
            _ => kind,
        };
        let elapsed = now.saturating_duration_since(sent.at);
        let timeout = kind.is_timeout().then_some(elapsed);
        self.observe(&mut sent, signal(finding, timeout), now);
        let timed_out = std::io::Error::from(std::io::ErrorKind::TimedOut);
        let error = source
            .as_deref()
            .map_or(&timed_out as _, |source| source as _);
        self.overrule(&mut finding, Err(error), &[]);
        let attempt = Attempt {
            number: sent.number,
            outcome: Outcome::Error(kind),
            elapsed,
            connect_time: (kind == ErrorKind::Connect).then_some(elapsed),
            wait: None,
        };
        self.history()
            .record(attempt, finding, Last::Error(kind, source), now);
    }

    /// Lets the user's closure have the last word on whether another attempt is worth it.
    fn overrule(&self, finding: &mut Finding, outcome: HeadOrError<'_>, body: &[u8]) {
        let Some(judge) = &self.lane.settings.retry_if else {
            return;
        };
        let worth_retrying = decide::is_worth_retrying(finding.class);
        match (judge.0)(&Seen {
            worth_retrying,
            outcome,
            body,
        }) {
            true if !worth_retrying => finding.class = Class::Transient,
            false if worth_retrying => finding.class = Class::Permanent,
            _ => {}
        }
    }

    #[inline]
    fn observe(&self, sent: &mut Sent, signal: Signal<'_>, now: Instant) {
        if let Some(ticket) = sent.ticket.take() {
            self.lane.control.observe(&self.head, ticket, signal, now);
        }
    }
}

/// What a failure tells the other calls to its origin.
fn signal(finding: Finding, timeout: Option<Duration>) -> Signal<'static> {
    match finding.class {
        Class::Transient => Signal::Failure { timeout },
        Class::RateLimited => Signal::RateLimited { hint: finding.hint },
        Class::OutOfQuota => Signal::OutOfQuota { hint: finding.hint },
        Class::Success | Class::InProgress | Class::Permanent => Signal::Neutral,
    }
}

/// Whether a body is meant to be read as it comes, and may never end.
fn is_open_ended<T>(response: &Response<T>) -> bool {
    const STREAMS: [&str; 4] = [
        "text/event-stream",
        "application/grpc",
        "application/x-ndjson",
        "multipart/x-mixed-replace",
    ];
    let content_type = response.headers().get(CONTENT_TYPE);
    response.status().is_informational()
        || content_type
            .is_some_and(|value| STREAMS.iter().any(|name| body::starts_with(value, name)))
}
