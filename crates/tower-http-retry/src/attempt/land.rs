//! The steps that take an attempt's outcome, and read as much of its body as is wanted.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use http::{HeaderMap, Response};
use tokio::time::Instant;

use super::{
    Inner, InnerBody, State,
    call::Call,
    flights::{Flights, Sent},
};
use crate::{
    ErrorKind, ReplayBody,
    body::Held,
    classify::{self, Finding},
    control::Signal,
    report::events,
    time::{Timer, When},
};

/// How much of a failed response is read, and for how long. That frees its connection for reuse,
/// and is enough for any error document.
const PEEK_BYTES: usize = 64 << 10;
const PEEK_TIME: Duration = Duration::from_secs(1);

pub(super) struct Reading<R> {
    pub(super) sent: Sent,
    response: Response<Held<R>>,
    received: Instant,
    read_for: ReadFor,
}

#[derive(Clone, Copy)]
enum ReadFor {
    /// To classify a failure. Whatever comes of it, the response stands.
    Peek,
    /// For `buffer_response`, with its limit. A failure to read is a failure of the attempt.
    Buffer(usize),
}

impl<S: Inner<B, R>, B: ReplayBody, R: InnerBody> Call<S, B, R> {
    /// Whether this is a first-try success that nobody wants a closer look at.
    #[inline]
    pub(super) fn is_healthy(&self, response: &Response<R>) -> bool {
        let settings = &self.lane.settings;
        self.looks_good(response)
            && self.attempts == 1
            && self.history.is_none()
            && settings.retry_if.is_none()
            && settings.buffer_response.is_none()
            && !events::wants_every_call()
    }

    #[inline]
    pub(super) fn observe_success(&self, mut sent: Sent, headers: &HeaderMap) {
        if self.lane.control.heeds_successes() {
            let now = Instant::now();
            let took = now.saturating_duration_since(sent.at);
            self.observe(&mut sent, Signal::Success { took, headers }, now);
        }
    }

    #[cold]
    pub(super) fn land(
        &mut self,
        sent: Sent,
        result: Result<Response<R>, S::Error>,
        flights: Pin<&mut Flights<S::Future>>,
    ) -> State<R> {
        let now = Instant::now();
        match result {
            Ok(response) if flights.oldest().is_none() || self.settles_hedge(&response) => {
                self.abandon(flights, now);
                return self.take_response(sent, response, now);
            }
            // While its twin is out, a failure is only noted: the first good answer wins.
            Ok(response) => {
                self.judge_response(sent, response.map(Held::new), now, now);
                self.history().last = None;
            }
            Err(error) => self.judge_error(sent, error.into(), now),
        }
        self.carry_on(&flights, now)
    }

    #[cold]
    pub(super) fn answer_alarm(
        &mut self,
        mut flights: Pin<&mut Flights<S::Future>>,
        cx: &mut Context<'_>,
    ) -> State<R> {
        let now = Instant::now();
        let Some(oldest) = flights.oldest() else {
            return self.conclude(now);
        };
        // Since the alarm was set, an upload may have moved on or the origin may have slowed down.
        let (end, hedge_at) = (self.end_of_attempt(oldest), self.hedge_at(oldest, now));
        if end.has_passed(now) {
            if let Some(sent) = flights.as_mut().drop_oldest() {
                self.judge_timeout(sent, now);
            }
        } else if !hedge_at.has_passed(now) {
            return State::Sending {
                alarm: end.min(hedge_at),
            };
        } else if let Some((future, sent)) = self.send_hedge(cx, now) {
            flights.as_mut().add_hedge(future, sent);
        }
        self.carry_on(&flights, now)
    }

    /// Whether a response is worth more than whatever its twin may bring. A write's refusal is
    /// not, since the twin may have caused it.
    fn settles_hedge(&self, response: &Response<R>) -> bool {
        let status = response.status();
        let is_answer =
            status.is_client_error() && !matches!(status.as_u16(), 408 | 421 | 425 | 429);
        self.looks_good(response) || is_answer && self.head.method().is_safe()
    }

    /// Waits for any attempt that is still out.
    fn carry_on(&mut self, flights: &Flights<S::Future>, now: Instant) -> State<R> {
        match flights.oldest() {
            Some(sent) => State::Sending {
                alarm: self.end_of_attempt(sent),
            },
            None => self.conclude(now),
        }
    }

    fn take_response(&mut self, sent: Sent, response: Response<R>, now: Instant) -> State<R> {
        let settings = &self.lane.settings;
        let looks_good = self.looks_good(&response);
        let is_open_ended =
            response.status().is_informational() || classify::is_stream(response.headers());
        let response = response.map(Held::new);
        let read_for = if looks_good {
            let is_wanted = !self.is_resume && !is_open_ended;
            settings
                .buffer_response
                .filter(|_| is_wanted)
                .map(ReadFor::Buffer)
        } else {
            let is_shown = settings.retry_if.is_some() && !is_open_ended;
            (is_shown || classify::wants_body(&self.reply(&response, now))).then_some(ReadFor::Peek)
        };
        match read_for {
            Some(read_for) => State::Reading {
                reading: Some(Box::new(Reading {
                    sent,
                    response,
                    received: now,
                    read_for,
                })),
            },
            None => {
                self.judge_response(sent, response, now, now);
                self.conclude(now)
            }
        }
    }

    pub(super) fn poll_reading(
        &mut self,
        slot: &mut Option<Box<Reading<R>>>,
        timer: Pin<&mut Timer>,
        cx: &mut Context<'_>,
    ) -> Poll<State<R>> {
        let reading = slot.as_mut().expect("taken only as the state ends");
        let (limit, until) = match reading.read_for {
            ReadFor::Peek => (PEEK_BYTES, When::after(reading.received, PEEK_TIME)),
            ReadFor::Buffer(limit) => (limit, self.end_of_attempt(reading.sent.at)),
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
            read_for,
        } = *slot.take().expect("seen above");
        match read_for {
            ReadFor::Buffer(_) if is_slow => self.judge_timeout(sent, now),
            ReadFor::Buffer(_) if let Some(error) = response.body_mut().take_error() => {
                // A head has come, whatever the error says of itself.
                let (_, finding) = classify::error(&error);
                let finding = Finding::perhaps_processed(finding.class);
                self.judge_failure(sent, ErrorKind::Transport, Some(error.into()), finding, now);
            }
            _ => self.judge_response(sent, response, received, now),
        }
        Poll::Ready(self.conclude(now))
    }
}
