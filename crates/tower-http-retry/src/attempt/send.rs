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
    timer::Timer,
};
use crate::{
    ErrorKind, ReplayBody, StopReason,
    control::{Admission, Ticket},
    decide::{self, Grounds},
    time::When,
};

/// Whether the budget and the pacer have let an attempt go.
pub(super) enum Leave {
    /// A first attempt asks only once the inner service is ready. Otherwise a batch that is queued
    /// behind a concurrency limit would all have passed before the first refusal.
    NotAsked,
    Given(Option<Ticket>),
}

impl<S: Inner<B, R>, B: ReplayBody, R: InnerBody> Call<S, B, R> {
    pub(super) fn poll_queued(
        &mut self,
        leave: &mut Leave,
        timer: Pin<&mut Timer>,
        cx: &mut Context<'_>,
    ) -> Poll<State<S::Future, R>> {
        match self.inner.poll_ready(cx) {
            Poll::Ready(Ok(())) => {
                let leave = mem::replace(leave, Leave::NotAsked);
                Poll::Ready(self.send(None, leave, Instant::now()))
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

    /// Sends an attempt on the inner service, which is ready. `head` is the caller's own, if that
    /// is still at hand.
    #[inline]
    pub(super) fn send(
        &mut self,
        head: Option<Parts>,
        leave: Leave,
        now: Instant,
    ) -> State<S::Future, R> {
        let instead = match self.clear_to_send(leave, now) {
            Ok(ticket) => match self.call_inner(head, ticket, now) {
                Some((future, sent)) => {
                    let flights = Flights::new(future, sent, self.hedge_at(now));
                    return State::Sending { flights };
                }
                None => StopReason::NotReplayable.into(),
            },
            Err(state) => state,
        };
        self.release_inner();
        instead
    }

    #[inline]
    fn clear_to_send(
        &mut self,
        leave: Leave,
        now: Instant,
    ) -> Result<Option<Ticket>, State<S::Future, R>> {
        if let Some(reason) = self.out_of_time(now) {
            return Err(reason.into());
        }
        if self.key_expiry().has_passed(now) {
            return Err(StopReason::KeyExpired.into());
        }
        if let Leave::Given(ticket) = leave {
            return Ok(ticket.map(|ticket| ticket.used_at(now)));
        }
        match self.lane.control.admit(&self.head, self.ask(now), now) {
            Admission::Go(ticket) => Ok(Some(ticket)),
            Admission::Refuse(refusal) => Err(self.refused(refusal)),
            // With no room to wait it goes now: by default no call fails without being sent.
            Admission::Wait(_) if !self.take_leases() => Ok(None),
            Admission::Wait(waiter) => Err(Self::gated(waiter, now)),
        }
    }

    #[inline]
    fn call_inner(
        &mut self,
        head: Option<Parts>,
        ticket: Option<Ticket>,
        now: Instant,
    ) -> Option<(S::Future, Sent)> {
        let mut head = head.or_else(|| self.head.restore())?;
        let body = self.upload.next(&self.head)?;
        if let Some(history) = &mut self.history {
            history.last = None;
            history.leases = None;
            history.turn = None;
        }
        self.first_sent.get_or_insert(now);
        self.attempts += 1;
        self.lane.count_attempt(self.attempts);
        let end = self.end();
        self.limits
            .stamp(&mut head, end, &self.lane.settings, self.is_grpc, now);
        let sent = Sent {
            number: self.attempts,
            at: now,
            ticket,
        };
        Some((self.inner.call(Request::from_parts(head, body)), sent))
    }

    #[inline]
    fn hedge_at(&self, now: Instant) -> When {
        let settings = &self.lane.settings;
        // An upstream that deduplicates would answer the twin with a 409.
        let may_hedge = settings.hedge.is_some()
            && self.attempts == 1
            && settings.max_attempts > 1
            && Grounds::of(&self.head, settings) == Grounds::Idempotent
            && decide::key_retention(&self.head, settings).is_none();
        let after = may_hedge.then(|| self.lane.control.hedge_after(&self.head, now));
        after
            .flatten()
            .map_or(When::Never, |after| When::after(now, after))
    }

    /// Sends a second copy, but only if it can go at once.
    pub(super) fn send_hedge(
        &mut self,
        cx: &mut Context<'_>,
        now: Instant,
    ) -> Option<(S::Future, Sent)> {
        let can_go =
            self.upload.is_complete() && matches!(self.inner.poll_ready(cx), Poll::Ready(Ok(())));
        let ticket = can_go
            .then(|| self.lane.control.pay_for_hedge(&self.head, now))
            .flatten();
        let hedge = ticket.and_then(|ticket| self.call_inner(None, Some(ticket), now));
        self.release_inner();
        hedge
    }
}
