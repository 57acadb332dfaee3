//! The steps up to the inner `call`.

use std::{
    mem,
    pin::Pin,
    task::{Context, Poll, ready},
};

use http::{Request, request::Parts};
use tokio::time::Instant;

use super::{
    Inner, InnerBody, State,
    call::Call,
    flights::{Flights, Sent},
    history::Last,
};
use crate::{
    ErrorKind, ReplayBody, StopReason,
    control::{Admission, Ticket},
    time::{Timer, When},
};

/// Whether the budget and the pacer have let an attempt go.
pub(super) enum Clearance {
    /// A first attempt asks only once the inner service is ready. Otherwise a batch that is queued
    /// behind a concurrency limit would all have passed before the first refusal.
    NotAsked,
    Given(Option<Ticket>),
}

impl<S: Inner<B, R>, B: ReplayBody, R: InnerBody> Call<S, B, R> {
    pub(super) fn poll_queued(
        &mut self,
        clearance: &mut Clearance,
        mut flights: Pin<&mut Flights<S::Future>>,
        timer: Pin<&mut Timer>,
        cx: &mut Context<'_>,
    ) -> Poll<State<R>> {
        match self.inner.poll_ready(cx) {
            Poll::Ready(Ok(())) => {
                let clearance = mem::replace(clearance, Clearance::NotAsked);
                let Some(mut head) = self.head.restore() else {
                    return Poll::Ready(StopReason::NotReplayable.into());
                };
                Poll::Ready(
                    match self.begin_attempt(&mut head, clearance, Instant::now()) {
                        Ok((body, sent, alarm)) => {
                            let future = self.inner.call(Request::from_parts(head, body));
                            flights.set(Flights::one(future, sent));
                            State::Sending { alarm }
                        }
                        Err(state) => state,
                    },
                )
            }
            Poll::Ready(Err(error)) => {
                let error = Last::Error(ErrorKind::Other, Some(error.into()));
                self.history().last.get_or_insert(error);
                Poll::Ready(StopReason::NotSendable.into())
            }
            Poll::Pending => {
                // What the service waits for may be a guard in the last response's extensions.
                if let Some(history) = &mut self.history
                    && let Some(Last::Response(response)) = &mut history.last
                {
                    response.extensions_mut().clear();
                }
                ready!(timer.poll_until(self.end().min(self.key_expiry()), cx));
                let reason = self.out_of_time(Instant::now());
                Poll::Ready(reason.unwrap_or(StopReason::KeyExpired).into())
            }
        }
    }

    /// Readies an attempt for the inner service, which is ready too. Gives its body and its alarm,
    /// or what to do instead.
    #[inline(always)]
    pub(super) fn begin_attempt(
        &mut self,
        head: &mut Parts,
        clearance: Clearance,
        now: Instant,
    ) -> Result<(B, Sent, When), State<R>> {
        let instead = match self.clear_to_send(clearance, now) {
            Ok(ticket) => match self.upload.next(&self.head) {
                Some(body) => {
                    let (sent, end) = self.stamp(head, ticket, now);
                    return Ok((body, sent, end.min(self.hedge_at(now, now))));
                }
                None => StopReason::NotReplayable.into(),
            },
            Err(state) => state,
        };
        self.release_inner();
        Err(instead)
    }

    #[inline(always)]
    fn clear_to_send(
        &mut self,
        clearance: Clearance,
        now: Instant,
    ) -> Result<Option<Ticket>, State<R>> {
        if let Some(reason) = self.out_of_time(now) {
            return Err(reason.into());
        }
        if self.key_expiry().has_passed(now) {
            return Err(StopReason::KeyExpired.into());
        }
        if let Clearance::Given(ticket) = clearance {
            return Ok(ticket.map(|ticket| ticket.used_at(now)));
        }
        match self.lane.control.wave_through(now) {
            Some(ticket) => Ok(Some(ticket)),
            None => self.ask_clearance(now),
        }
    }

    #[cold]
    fn ask_clearance(&mut self, now: Instant) -> Result<Option<Ticket>, State<R>> {
        match self.lane.control.admit(&self.head, self.ask(now), now) {
            Admission::Go(ticket) => Ok(Some(ticket)),
            Admission::Refuse(refusal) => Err(self.refused(refusal)),
            // With no room to wait it goes now: by default no call fails without being sent.
            Admission::Wait(_) if !self.take_leases() => Ok(None),
            Admission::Wait(waiter) => Err(Self::gated(waiter, now)),
        }
    }

    /// Counts an attempt, and tells it of its time. Gives the moment at which that runs out.
    #[inline(always)]
    pub(super) fn stamp(
        &mut self,
        head: &mut Parts,
        ticket: Option<Ticket>,
        now: Instant,
    ) -> (Sent, When) {
        if let Some(history) = &mut self.history {
            history.last = None;
            history.leases = None;
            history.turn = None;
        }
        self.attempts += 1;
        self.lane.count_attempt(self.attempts);
        let end = match self.first_sent {
            Some(_) => self.end(),
            None => {
                self.limits.start(now);
                self.limits.end(*self.first_sent.insert(now))
            }
        };
        let settings = &self.lane.settings;
        let end_of_attempt = end.min(When::after(now, settings.attempt_timeout));
        self.limits
            .stamp(head, end, end_of_attempt, settings, self.is_grpc, now);
        let sent = Sent {
            number: self.attempts,
            at: now,
            ticket,
        };
        (sent, end_of_attempt)
    }
}
