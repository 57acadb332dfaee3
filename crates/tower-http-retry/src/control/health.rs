//! What a line's outcomes say of its upstream.

use super::{
    Cause, MEMORY, QUIET, RUN, Seconds,
    history::{Pattern, SentAttempt},
};

/// A run of failures must span so many calls, or a few that always fail would pass for an outage.
const RUN_CALLS: usize = 6;
/// So many throttled retries beside successes, and none that succeeds, show calls to be bad.
const FUTILE_RETRIES: u32 = 3;
/// The weight of one success in the estimate of how long they take, as in TCP.
const SMOOTHING: f64 = 0.125;

/// Whether a retry can cure a 429.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Retries {
    /// None has succeeded yet, and so many have failed while other calls succeeded.
    Untested(u32),
    Help,
    /// Some calls are throttled at any pace, such as one tenant's or one item's.
    Futile,
}

#[derive(Debug)]
pub(super) struct Health {
    /// The latest failure.
    pub(super) cause: Cause,
    pub(super) failed_at: Seconds,
    throttled_at: Seconds,
    /// The newest attempt that succeeded, and when a success last came.
    pub(super) succeeded: u64,
    pub(super) succeeded_at: Seconds,
    /// How long successes take.
    pub(super) latency: Seconds,
    /// The attempt at which a run of failures was noticed, until a later one succeeds.
    down_at: Option<u64>,
    /// Whether the failures come from too much load, which retries would add to.
    pub(super) is_under_load: bool,
    pub(super) retries: Retries,
    /// Whether a 429 has asked for more than a second. Otherwise a second may be any wait.
    pub(super) has_exact_hints: bool,
}

impl Health {
    pub(super) fn new(now: Seconds) -> Self {
        Self {
            cause: Cause::Fault,
            failed_at: now,
            throttled_at: f64::NEG_INFINITY,
            succeeded: 0,
            succeeded_at: now,
            latency: 0.0,
            down_at: None,
            is_under_load: false,
            retries: Retries::Untested(0),
            has_exact_hints: false,
        }
    }

    /// Whether every attempt fails.
    pub(super) fn is_down(&self) -> bool {
        self.down_at.is_some()
    }

    pub(super) fn is_throttled(&self) -> bool {
        self.cause == Cause::Throttled
    }

    /// Whether the latest failure is of another kind than the 429s that the upstream also sends.
    pub(super) fn may_be_stray(&self) -> bool {
        !self.is_throttled() && self.failed_at < self.throttled_at + MEMORY
    }

    pub(super) fn on_success(
        &mut self,
        attempt: Option<SentAttempt>,
        is_retry: bool,
        took: Seconds,
        now: Seconds,
    ) {
        let weight = match attempt {
            _ if self.latency == 0.0 => 1.0,
            // Of the attempts from before the trouble, only the slowest are left to hear from.
            None if took > self.latency => 0.0,
            _ => SMOOTHING,
        };
        self.latency += weight * (took - self.latency);
        self.succeeded = self
            .succeeded
            .max(attempt.map_or(0, |attempt| attempt.number));
        self.succeeded_at = now;
        self.down_at.take_if(|number| self.succeeded > *number);
        // Timeouts take too long to come back for their absence to show that the load has passed.
        if now > self.failed_at + QUIET && self.cause != Cause::Timeout {
            self.is_under_load = false;
        }
        if is_retry {
            self.retries = Retries::Help;
        }
    }

    /// `is_suspect` says that the call has failed before, while later attempts of others succeeded.
    /// It is true at most twice for a call, so that one call cannot decide for all.
    pub(super) fn on_failure(
        &mut self,
        cause: Cause,
        hint: Seconds,
        is_suspect: bool,
        now: Seconds,
    ) {
        self.cause = cause;
        self.failed_at = now;
        if self.is_throttled() {
            self.throttled_at = now;
            self.has_exact_hints |= hint > 1.0;
        }
        if let Retries::Untested(failed) = self.retries
            && is_suspect
            && self.is_throttled()
        {
            self.retries = match failed + 1 {
                FUTILE_RETRIES => Retries::Futile,
                failed => Retries::Untested(failed),
            };
        }
    }

    /// `calls` are those in progress. A known pool is down on less evidence, since waiting costs it
    /// nothing.
    pub(super) fn on_pattern(
        &mut self,
        pattern: Pattern,
        attempt: SentAttempt,
        calls: f64,
        is_known_pool: bool,
    ) {
        let Pattern {
            witnesses_in_run: run,
            first_attempts_in_run,
            ..
        } = pattern;
        let spans_many = first_attempts_in_run >= RUN_CALLS || calls >= RUN as f64;
        let is_down = if is_known_pool {
            run >= RUN_CALLS
        } else {
            run >= RUN && spans_many
        };
        if is_down && attempt.number > self.succeeded {
            self.down_at.get_or_insert(attempt.number);
        }
        if first_attempts_in_run >= RUN && self.retries != Retries::Help {
            self.retries = Retries::Untested(0);
        }
    }

    pub(super) fn on_load(&mut self, depends_on_load: bool) {
        self.is_under_load = self.cause == Cause::Timeout || depends_on_load && !self.is_down();
    }
}
