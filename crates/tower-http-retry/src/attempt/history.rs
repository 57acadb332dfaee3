//! What a call in trouble remembers.

use std::time::Duration;

use http::Response;
use tokio::time::Instant;
use tower::BoxError;

use crate::{
    Attempt, Error, ErrorKind, Outcome, Report,
    body::Held,
    classify::{Class, Finding},
    control::Waiter,
    decide::LEAST_ROOM,
    prepare::Snapshot,
    report::events,
    shared::Lease,
    time::When,
};

/// The outcome that the caller gets if the call stops now.
pub(super) enum Last<R> {
    Response(Response<Held<R>>),
    Error(ErrorKind, Option<BoxError>),
}

impl<R> Last<R> {
    /// The report of a retry layer beneath.
    pub(super) fn report(&self) -> Option<&Report> {
        match self {
            Self::Response(response) => response.extensions().get(),
            Self::Error(_, source) => Error::find(source.as_deref()?).map(Error::report),
        }
    }
}

pub(super) struct History<R> {
    pub(super) request_id: String,
    pub(super) attempts: Vec<Attempt>,
    /// How many of `attempts` have had their event.
    logged: usize,
    pub(super) last: Option<Last<R>>,
    pub(super) finding: Finding,
    pub(super) may_have_applied: bool,
    /// The latest time that any response has asked for.
    pub(super) not_before: When,
    /// The quickest that the upstream has answered.
    quickest: Option<Duration>,
    pub(super) budget_wait: Duration,
    pub(super) pacer_wait: Duration,
    /// While the call waits: its share of the caps on waiting calls and on held bytes.
    pub(super) leases: Option<(Lease, Lease)>,
    /// Keeps the calls behind this one at the pacer until it is sent.
    pub(super) turn: Option<Waiter>,
}

impl<R> History<R> {
    pub(super) fn new(head: &Snapshot, started: Instant) -> Self {
        Self {
            request_id: events::request_id(head),
            attempts: Vec::new(),
            logged: 0,
            last: None,
            finding: Finding::unprocessed(Class::Transient),
            may_have_applied: false,
            not_before: When::At(started),
            quickest: None,
            budget_wait: Duration::ZERO,
            pacer_wait: Duration::ZERO,
            leases: None,
            turn: None,
        }
    }

    /// Takes an attempt's outcome. A hint counts from `received`.
    pub(super) fn record(
        &mut self,
        attempt: Attempt,
        finding: Finding,
        last: Last<R>,
        received: Instant,
    ) {
        self.attempts.push(attempt);
        self.may_have_applied |= finding.processed;
        if let Some(hint) = finding.hint {
            self.not_before = self.not_before.max(When::after(received, hint));
        }
        self.finding = finding;
        self.last = Some(last);
    }

    pub(super) fn record_abandoned(&mut self, number: u32, elapsed: Duration) {
        self.attempts.push(Attempt {
            number,
            outcome: Outcome::Abandoned,
            elapsed,
            connect_time: None,
            wait: None,
        });
        self.may_have_applied = true;
    }

    pub(super) fn answered_in(&mut self, time: Duration) {
        self.quickest = Some(self.quickest.map_or(time, |quickest| quickest.min(time)));
    }

    /// The time to leave for one more attempt.
    pub(super) fn room(&self) -> Duration {
        self.quickest.unwrap_or_default().max(LEAST_ROOM)
    }

    /// Emits the events of failed attempts, once it is known what follows them.
    pub(super) fn log_failures(&mut self, head: &Snapshot) {
        let successes = usize::from(self.finding.class == Class::Success);
        let failures = self.attempts.len().saturating_sub(successes);
        for attempt in self.attempts.iter().take(failures).skip(self.logged) {
            if attempt.outcome != Outcome::Abandoned {
                events::attempt_failed(head, &self.request_id, attempt);
            }
        }
        self.logged = failures;
    }
}
