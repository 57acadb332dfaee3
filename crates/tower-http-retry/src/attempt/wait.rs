//! The steps between one attempt and the next.

use std::{
    pin::Pin,
    task::{Context, Poll, Waker, ready},
    time::Duration,
};

use http::Request;
use tokio::time::Instant;

use super::{
    Inner, InnerBody, State,
    call::Call,
    history::{History, Last},
    send::Clearance,
};
use crate::{
    Deadline, ReplayBody, Report, StopReason, Verified,
    body::Held,
    classify::Class,
    control::{Admission, Ask, Gate, Purpose, Reason, Refusal, Ticket, Turn, Waiter},
    decide::{self, Decision, Facts, Grounds, LEAST_ROOM},
    settings::VerifyFuture,
    time::{Timer, When},
};

/// How long a retry waits for an earlier attempt to let go of a body that cannot be aborted.
const RECLAIM_TIME: Duration = Duration::from_secs(10);

pub(super) struct Gated {
    waiter: Waiter,
    /// The wait up to here has been counted.
    counted: Instant,
}

impl<S: Inner<B, R>, B: ReplayBody, R: InnerBody> Call<S, B, R> {
    /// What follows an attempt that has been judged.
    pub(super) fn conclude(&mut self, now: Instant) -> State<R> {
        let out_of_time = self.out_of_time(now);
        let history = self.history();
        let beneath = history
            .last
            .as_ref()
            .and_then(Last::report)
            .map(Report::stop_reason);
        let has_failed = matches!(history.last, Some(Last::Error(..)));
        if let Some(reason) = out_of_time.filter(|_| has_failed).or(beneath) {
            reason.into()
        } else if history.finding.class == Class::Success {
            StopReason::Succeeded.into()
        } else {
            self.decide(rand::random(), now)
        }
    }

    pub(super) fn decide(&mut self, dice: f64, now: Instant) -> State<R> {
        let history = self.history();
        let (finding, not_before, room) = (history.finding, history.not_before, history.room());
        let facts = Facts {
            finding,
            attempts: self.attempts,
            grounds: Grounds::of(&self.head, &self.lane.settings),
            replayable: self.upload.is_replayable(),
            hint_left: not_before.left(now),
            time_left: self.end().left(now),
            room,
            retention_left: self.key_expiry().left(now),
        };
        match decide::decide(&facts, &self.lane.settings, dice) {
            Decision::Stop(reason) => reason.into(),
            Decision::Verify => self.verify(),
            Decision::Wait(wait) => self.begin_wait(wait, now),
        }
    }

    fn verify(&mut self) -> State<R> {
        let (Some(hook), Some(mut head)) = (self.lane.settings.verify.clone(), self.head.restore())
        else {
            return StopReason::NotRepeatable.into();
        };
        head.extensions.insert(Deadline::at(self.end()));
        // A request that is still being sent could apply after the hook has found that it did not.
        self.let_go_of_request();
        State::Verifying {
            verdict: (hook.0)(Request::from_parts(head, ())),
        }
    }

    pub(super) fn poll_verifying(
        &mut self,
        verdict: &mut VerifyFuture,
        timer: Pin<&mut Timer>,
        cx: &mut Context<'_>,
    ) -> Poll<State<R>> {
        let Poll::Ready(verdict) = verdict.as_mut().poll(cx) else {
            let end = self.end();
            return timer
                .poll_until(end, cx)
                .map(|()| self.limits.name_of(end).into());
        };
        let history = self.history();
        Poll::Ready(match verdict {
            Verified::Applied(response) => {
                history.last = Some(Last::Response(response.map(Held::from_bytes)));
                StopReason::Verified.into()
            }
            Verified::NotApplied => {
                history.finding.processed = false;
                history.may_have_applied = false;
                self.decide(rand::random(), Instant::now())
            }
            Verified::Unknown => StopReason::NotRepeatable.into(),
        })
    }

    fn begin_wait(&mut self, wait: Duration, now: Instant) -> State<R> {
        if let Some(refusal) = self
            .lane
            .control
            .refuses_retry(&self.head, self.ask(now), now)
        {
            return self.refused(refusal);
        }
        if !self.take_leases() {
            return StopReason::LayerFull.into();
        }
        self.let_go_of_request();
        if let Some(history) = &mut self.history {
            if let Some(Last::Response(response)) = &mut history.last {
                response.body_mut().discard_rest();
            }
            if let Some(attempt) = history.attempts.last_mut() {
                attempt.wait = Some(wait);
            }
            history.log_failures(&self.head);
        }
        // Jitter on a hint keeps calls apart, which a pacer does better. Under one, it would only let
        // newer calls use up the allowance first.
        let (_, backoff) = self.lane.settings.backoff.range(self.attempts);
        let until = When::after(now, wait);
        let if_paced = self.history().not_before.max(When::after(now, backoff));
        State::Sleeping {
            until,
            if_paced: if_paced.min(until),
        }
    }

    /// Lets go of the last attempt's permit, and cuts off its body.
    fn let_go_of_request(&mut self) {
        self.release_inner();
        let _ = self
            .upload
            .poll_reclaim(&mut Context::from_waker(Waker::noop()));
    }

    /// Counts this call against the layer's caps for as long as it waits. False if there is no room.
    pub(super) fn take_leases(&mut self) -> bool {
        let held = match &self.history().last {
            Some(Last::Response(response)) => response.body().read().len(),
            _ => 0,
        };
        let leases = self
            .lane
            .waiting
            .lease(1)
            .zip(self.lane.held_bytes.lease(held));
        let history = self.history();
        history.leases = leases;
        history.leases.is_some()
    }

    pub(super) fn poll_sleeping(
        &mut self,
        until: When,
        if_paced: When,
        timer: Pin<&mut Timer>,
        cx: &mut Context<'_>,
    ) -> Poll<State<R>> {
        ready!(timer.poll_until(if_paced, cx));
        if if_paced < until && !self.lane.control.paces(&self.head, Instant::now()) {
            return Poll::Ready(State::Sleeping {
                until,
                if_paced: until,
            });
        }
        // The server's time has come, so a report no longer has it to pass on.
        self.history().finding.hint = None;
        let until = When::after(Instant::now(), RECLAIM_TIME);
        Poll::Ready(State::Reclaiming { until })
    }

    pub(super) fn poll_reclaiming(
        &mut self,
        until: When,
        timer: Pin<&mut Timer>,
        cx: &mut Context<'_>,
    ) -> Poll<State<R>> {
        let reclaimed = self.upload.poll_reclaim(cx);
        if reclaimed.is_pending() {
            ready!(timer.poll_until(until.min(self.end()), cx));
        }
        if reclaimed != Poll::Ready(true) {
            return Poll::Ready(StopReason::NotReplayable.into());
        }
        let now = Instant::now();
        Poll::Ready(
            match self.lane.control.admit(&self.head, self.ask(now), now) {
                Admission::Go(ticket) => Self::cleared(ticket),
                Admission::Wait(waiter) => Self::gated(waiter, now),
                Admission::Refuse(refusal) => self.refused(refusal),
            },
        )
    }

    pub(super) fn poll_gated(
        &mut self,
        gated: &mut Gated,
        mut timer: Pin<&mut Timer>,
        cx: &mut Context<'_>,
    ) -> Poll<State<R>> {
        loop {
            let now = Instant::now();
            let history = self.history();
            *match gated.waiter.gate() {
                Gate::Budget => &mut history.budget_wait,
                Gate::Pacer => &mut history.pacer_wait,
            } += now.saturating_duration_since(gated.counted);
            gated.counted = now;

            let wake_at = match gated.waiter.poll(cx, now) {
                Turn::Go(ticket) => {
                    self.history().turn = Some(gated.waiter.take_turn());
                    return Poll::Ready(Self::cleared(ticket));
                }
                Turn::Refuse(refusal) => return Poll::Ready(self.refused(refusal)),
                Turn::Pending { wake_at } => When::At(wake_at),
            };
            ready!(timer.as_mut().poll_until(wake_at, cx));
        }
    }

    /// The question for the budget and the pacer.
    pub(super) fn ask(&self, now: Instant) -> Ask {
        let history = self.history.as_deref();
        let purpose = match history.map(|history| history.finding.class) {
            _ if self.attempts == 0 => Purpose::First,
            Some(Class::RateLimited) => Purpose::RateLimitRetry,
            _ => Purpose::Retry,
        };
        // `max_elapsed` bounds a hold too, although it has not begun to run before a first send.
        let end = self.end().min(self.limits.end(now)).min(self.key_expiry());
        Ask {
            purpose,
            latest: end.minus(history.map_or(LEAST_ROOM, History::room), now),
            attempts: self.attempts,
            last: self.attempts.saturating_add(1) >= self.lane.settings.max_attempts,
        }
    }

    pub(super) fn gated(waiter: Waiter, counted: Instant) -> State<R> {
        State::Gated {
            gated: Box::new(Gated { waiter, counted }),
        }
    }

    fn cleared(ticket: Ticket) -> State<R> {
        State::Queued {
            clearance: Clearance::Given(Some(ticket)),
            _place: None,
        }
    }

    pub(super) fn refused(&mut self, refusal: Refusal) -> State<R> {
        let finding = &mut self.history().finding;
        finding.hint = finding.hint.max(refusal.retry_after);
        State::from(match refusal.reason {
            Reason::Budget => StopReason::BudgetExhausted,
            Reason::Paced => StopReason::RateLimited,
            Reason::Down => StopReason::UpstreamDown,
            Reason::OutOfQuota => StopReason::OutOfQuota,
        })
    }
}
