use crate::StopReason;

/// What a layer and its services have done so far, from [`RetryLayer::counters`].
///
/// [`RetryLayer::counters`]: crate::RetryLayer::counters
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Counters {
    /// Calls begun.
    pub calls: u64,
    /// Requests handed to the inner service.
    pub attempts: u64,
    /// Attempts after a call's first, with hedges and resumed downloads.
    pub retries: u64,
    /// Calls that are now waiting for the inner service to take their first attempt.
    pub queued: usize,
    /// Calls that are now waiting for a backoff, the budget or the pacer.
    pub waiting: usize,
    /// Bytes now held of streamed uploads and failed responses.
    pub held_bytes: usize,
    pub(super) give_ups: [u64; StopReason::ALL.len()],
}

impl Counters {
    /// The calls that did not succeed, and the downloads that could not be resumed, counted for each reason.
    pub fn give_ups(&self) -> impl Iterator<Item = (StopReason, u64)> + use<> {
        let counts = StopReason::ALL.into_iter().zip(self.give_ups);
        counts.filter(|(reason, _)| !reason.is_success())
    }
}
