//! The last stage: tell the caller, and the logs, what happened.

mod attempt;
mod error;
pub(crate) mod events;
mod reason;

use std::{fmt, time::Duration};

pub use attempt::{Attempt, Outcome};
pub use error::{Error, ErrorKind};
pub use reason::StopReason;

/// What became of a call: each attempt, why it stopped, and what to do next.
///
/// It is in the extensions of every response but a first-try success, and in every [`Error`].
///
/// ```
/// use tower_http_retry::{Failure, Report};
///
/// fn needs_a_person<B>(response: &http::Response<B>) -> bool {
///     let report = response.extensions().get::<Report>();
///     report.and_then(Report::failure) == Some(Failure::OutcomeUnknown)
/// }
/// ```
#[derive(Clone)]
pub struct Report {
    pub(crate) history: Vec<Attempt>,
    pub(crate) stop_reason: StopReason,
    pub(crate) failure: Option<Failure>,
    pub(crate) may_have_applied: bool,
    pub(crate) retry_after: Option<Duration>,
    pub(crate) elapsed: Duration,
    pub(crate) budget_wait: Duration,
    pub(crate) pacer_wait: Duration,
    pub(crate) request_id: String,
    pub(crate) key: Option<String>,
}

/// A failed call, sorted by what to do next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Failure {
    /// Try again later.
    Transient,
    /// Change the request or the set-up first.
    Permanent,
    /// Come back when the quota is renewed.
    OutOfQuota,
    /// It may have taken effect. Find out, or send it again only under the same key.
    OutcomeUnknown,
}

impl Report {
    /// How many attempts were sent.
    pub fn attempts(&self) -> u32 {
        self.history.len() as u32
    }

    /// Each attempt, in the order in which they ended.
    pub fn history(&self) -> &[Attempt] {
        &self.history
    }

    /// Why there was no further attempt.
    pub fn stop_reason(&self) -> StopReason {
        self.stop_reason
    }

    /// What to do next, or `None` if the call succeeded.
    pub fn failure(&self) -> Option<Failure> {
        self.failure
    }

    /// Whether the request may have taken effect. False only if no attempt at all was processed.
    pub fn may_have_applied(&self) -> bool {
        self.may_have_applied
    }

    /// When to come back, if the server said. `Duration::MAX` is a wait too long to hold.
    pub fn retry_after(&self) -> Option<Duration> {
        self.retry_after
    }

    /// The time from `call` until this report.
    pub fn elapsed(&self) -> Duration {
        self.elapsed
    }

    /// How long the call waited for the retry budget.
    pub fn budget_wait(&self) -> Duration {
        self.budget_wait
    }

    /// How long the call waited for the pacer.
    pub fn pacer_wait(&self) -> Duration {
        self.pacer_wait
    }

    /// The ID on this call's events: tower-http's `RequestId`, or else the request's
    /// `x-request-id` header, or else a random one that the upstream has not seen.
    pub fn request_id(&self) -> &str {
        &self.request_id
    }

    /// The idempotency key that the request carried, without quotes.
    pub fn idempotency_key(&self) -> Option<&str> {
        self.key.as_deref()
    }

    /// A call with nothing to tell.
    pub(crate) fn is_first_try_success(&self) -> bool {
        self.stop_reason == StopReason::Succeeded
            && self.attempts() == 1
            && self.pacer_wait.is_zero()
    }

    /// Puts the attempts of a retry layer beneath in place of the one that they made up.
    pub(crate) fn absorb(&mut self, beneath: &Self) {
        self.history.pop();
        let before = self.attempts();
        self.history
            .extend(beneath.history.iter().map(|attempt| Attempt {
                number: attempt.number.saturating_add(before),
                ..*attempt
            }));
        if self.failure != Some(Failure::OutcomeUnknown) {
            self.failure = beneath.failure;
        }
        self.retry_after = beneath.retry_after;
        self.budget_wait += beneath.budget_wait;
        self.pacer_wait += beneath.pacer_wait;
        self.key = self.key.take().or_else(|| beneath.key.clone());
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.history.as_slice() {
            [] => f.write_str("not sent")?,
            [only] => write!(f, "{} after 1 attempt", only.outcome)?,
            [.., last] => write!(f, "{} after {} attempts", last.outcome, self.attempts())?,
        }
        write!(
            f,
            " in {:.1?}; stopped because {}",
            self.elapsed, self.stop_reason
        )?;
        if self.failure.is_none() {
            return Ok(());
        }
        match self.retry_after {
            Some(Duration::MAX) | None => {}
            Some(wait) => write!(f, "; come back in {wait:.1?}")?,
        }
        f.write_str(if self.may_have_applied {
            "; the request may have been applied"
        } else {
            "; the request was not applied"
        })
    }
}

impl fmt::Debug for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Report")
            .field("stop_reason", &self.stop_reason)
            .field("failure", &self.failure)
            .field("may_have_applied", &self.may_have_applied)
            .field("retry_after", &self.retry_after)
            .field("budget_wait", &self.budget_wait)
            .field("pacer_wait", &self.pacer_wait)
            .field("request_id", &self.request_id)
            .field("history", &self.history)
            .finish_non_exhaustive()
    }
}
