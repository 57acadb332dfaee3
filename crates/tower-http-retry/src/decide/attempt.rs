use std::time::Duration;

use crate::classify::Outcome;

/// One attempt of a call, in its [`Report`](crate::Report).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Attempt {
    /// 1 for the first.
    pub number: u32,
    /// What it came to.
    pub outcome: Outcome,
    /// The time from the inner `call` to the outcome.
    pub elapsed: Duration,
    /// The part of that spent on connecting, zero on a pooled connection. For a response it is
    /// known only with a [`ConnectTimerLayer`](crate::ConnectTimerLayer).
    pub connect_time: Option<Duration>,
    /// The backoff or hint that followed it.
    pub wait: Option<Duration>,
}

impl Attempt {
    pub(crate) fn new(number: u32, outcome: Outcome, elapsed: Duration) -> Self {
        Self {
            number,
            outcome,
            elapsed,
            connect_time: None,
            wait: None,
        }
    }
}
