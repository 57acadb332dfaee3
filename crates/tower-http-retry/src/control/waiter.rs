//! A call on its way through the budget and then the pacer.

use std::{
    sync::Arc,
    task::{Context, Waker},
};

use tokio::time::Instant;

use super::{
    Admission, Ask, Fare, Gate, Queues, Ticket, Turn, budget,
    line::{self, Step, Visit},
};

/// A place in line. Dropping it leaves the line and passes the turn on.
///
/// It owns no timer: poll it when woken, or at the time that the last poll gave.
#[derive(Debug)]
pub(crate) struct Waiter {
    queues: Arc<Queues>,
    /// The keys of the valves that are still to be passed.
    budget: Option<u64>,
    pacer: Option<u64>,
    visit: Visit,
    fare: Fare,
}

impl Waiter {
    pub(super) fn new(
        queues: Arc<Queues>,
        budget: Option<u64>,
        pacer: Option<u64>,
        ask: Ask,
        now: Instant,
    ) -> Self {
        let visit = Visit {
            ask,
            since: now,
            place: None,
        };
        Self {
            queues,
            budget,
            pacer,
            visit,
            fare: Fare::Free,
        }
    }

    /// Tries the valves once. No wake-up is lost, since the first real poll tries them again.
    pub(super) fn admit(mut self, now: Instant) -> Admission {
        match self.poll(&mut Context::from_waker(Waker::noop()), now) {
            Turn::Go(ticket) => Admission::Go(ticket),
            Turn::Refuse(refusal) => Admission::Refuse(refusal),
            Turn::Pending { .. } => Admission::Wait(self),
        }
    }

    pub(crate) fn poll(&mut self, cx: &mut Context<'_>, now: Instant) -> Turn {
        loop {
            let (step, next_in_line) = self.step(cx.waker(), now);
            line::wake(next_in_line);
            match step {
                Step::Wait(wake_at) => return Turn::Pending { wake_at },
                Step::Refuse(refusal) => return Turn::Refuse(refusal),
                Step::Pass(ticket) if self.budget.is_some() && self.pacer.is_some() => {
                    (self.budget, self.fare, self.visit.since) = (None, ticket.fare, now);
                }
                Step::Pass(ticket) => return Turn::Go(ticket),
            }
        }
    }

    pub(crate) fn gate(&self) -> Gate {
        match self.budget {
            Some(_) => Gate::Budget,
            None => Gate::Pacer,
        }
    }

    fn step(&mut self, waker: &Waker, now: Instant) -> (Step, Option<Waker>) {
        let Self {
            queues,
            visit,
            fare,
            ..
        } = self;
        let purpose = visit.ask.purpose;
        let ticket = || Ticket {
            fare: *fare,
            ..Ticket::new(purpose, now)
        };
        if let Some(key) = self.budget {
            let step = queues
                .budgets
                .entry(key, now, |budget| budget.step(visit, ticket(), waker, now));
            return step.unwrap_or((Step::Refuse(budget::SPENT), None));
        }
        let step = self.pacer.and_then(|key| {
            queues
                .pacers
                .find(|| key, now, |pacer| pacer.step(visit, ticket(), waker, now))
        });
        step.unwrap_or_else(|| (Step::Pass(ticket()), None))
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        let next_in_line = match (self.visit.place, self.budget, self.pacer) {
            (Some(place), Some(key), _) => {
                self.queues.budgets.get(key, |budget| budget.leave(place))
            }
            (Some(place), None, Some(key)) => {
                self.queues.pacers.get(key, |pacer| pacer.leave(place))
            }
            _ => None,
        };
        line::wake(next_in_line.flatten());
    }
}
