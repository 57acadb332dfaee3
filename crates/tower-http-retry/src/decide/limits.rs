//! The time limits of one call.

use std::time::Duration;

use http::request::Parts;
use tokio::time::Instant;

use super::StopReason;
use crate::{
    policy::{Deadline, Settings},
    request::grpc,
    time::When,
};

/// For a call with no limit of its own. It is longer than nearly any answer that does come.
const DEFAULT_MAX_ELAPSED: Duration = Duration::from_secs(600);
/// For a call with no limit of its own. It outlasts a restart, or a limit by the minute.
pub(super) const DEFAULT_MAX_WAIT: Duration = Duration::from_secs(120);

#[derive(Clone, Copy, Debug)]
pub(crate) struct TimeLimits {
    /// Runs from `call` to the end of the response body.
    pub(crate) deadline: When,
    /// Runs from the first send, or the upload's last progress, to the final response head.
    max_elapsed: Duration,
    /// When a layer above stops waiting for the response head.
    inherited: When,
    /// Whether the call has a deadline or a `max_elapsed`, so that the defaults do not apply.
    pub(crate) is_set: bool,
}

impl TimeLimits {
    #[inline(always)]
    pub(crate) fn new(settings: &Settings, head: &Parts, is_grpc: bool, now: Instant) -> Self {
        let mut deadline = settings.deadline.map(|time| When::after(now, time));
        let mut inherited = When::Never;
        if let Some(own) = head.extensions.get::<Deadline>() {
            deadline = least(deadline, own.whole_call);
            inherited = own.head;
        }
        if is_grpc && let Some(timeout) = grpc::timeout(&head.headers) {
            deadline = least(deadline, When::after(now, timeout));
        }
        Self {
            deadline: deadline.unwrap_or(When::Never),
            inherited,
            max_elapsed: settings.max_elapsed.unwrap_or(match deadline {
                Some(_) => Duration::MAX,
                None => DEFAULT_MAX_ELAPSED.max(settings.attempt_timeout.unwrap_or_default()),
            }),
            is_set: deadline.is_some() || settings.max_elapsed.is_some(),
        }
    }

    /// The most that the call may spend in waits.
    pub(super) fn max_wait(&self) -> Duration {
        if self.is_set {
            Duration::MAX
        } else {
            DEFAULT_MAX_WAIT
        }
    }

    /// The limit for a call that has sent nothing yet.
    #[inline]
    pub(crate) fn end_of_queueing(&self) -> When {
        self.deadline.min(self.inherited)
    }

    /// Starts `max_elapsed`. What is left of an inherited limit becomes a part of it, and so starts
    /// again with it when an upload moves on.
    #[inline]
    pub(super) fn start(&mut self, now: Instant) {
        if self.inherited != When::Never {
            self.max_elapsed = self.max_elapsed.min(self.inherited.left(now));
        }
    }

    /// The earlier of the two limits, with `max_elapsed` running since `active`.
    #[inline]
    pub(super) fn end(&self, active: Instant) -> When {
        self.deadline.min(When::after(active, self.max_elapsed))
    }

    /// Which of the two limits `end` stands for.
    pub(crate) fn name_of(&self, end: When) -> StopReason {
        if end == self.deadline {
            StopReason::Deadline
        } else {
            StopReason::MaxElapsed
        }
    }
}

fn least(known: Option<When>, other: When) -> Option<When> {
    Some(known.map_or(other, |known| known.min(other)))
}
