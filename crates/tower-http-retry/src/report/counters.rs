use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::decide::StopReason;

/// How many copies there are of what every call writes to. Each thread uses one.
pub(crate) const SHARDS: usize = 32;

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
    give_ups: [u64; StopReason::ALL.len()],
}

impl Counters {
    /// The calls that did not succeed, and the downloads that could not be resumed, counted for
    /// each reason.
    pub fn give_ups(&self) -> impl Iterator<Item = (StopReason, u64)> + use<> {
        let counts = StopReason::ALL.into_iter().zip(self.give_ups);
        counts.filter(|(reason, _)| !reason.is_success())
    }
}

/// The running totals behind [`Counters`].
#[derive(Default)]
pub(crate) struct Counts {
    shards: [CountsShard; SHARDS],
    retries: AtomicU64,
    give_ups: [AtomicU64; StopReason::ALL.len()],
}

/// On one cache line, these writes would make threads take turns.
#[derive(Default)]
#[repr(align(128))]
struct CountsShard {
    calls: AtomicU64,
    attempts: AtomicU64,
}

impl Counts {
    #[inline]
    pub(crate) fn add_call(&self, shard: usize) {
        self.shards[shard].calls.fetch_add(1, Relaxed);
    }

    #[inline]
    pub(crate) fn add_attempt(&self, shard: usize, number: u32) {
        self.shards[shard].attempts.fetch_add(1, Relaxed);
        if number > 1 {
            self.retries.fetch_add(1, Relaxed);
        }
    }

    pub(crate) fn add_give_up(&self, reason: StopReason) {
        self.give_ups[reason as usize].fetch_add(1, Relaxed);
    }

    pub(crate) fn read(&self, queued: usize, waiting: usize, held_bytes: usize) -> Counters {
        let shards = || self.shards.iter();
        Counters {
            calls: shards().map(|shard| shard.calls.load(Relaxed)).sum(),
            attempts: shards().map(|shard| shard.attempts.load(Relaxed)).sum(),
            retries: self.retries.load(Relaxed),
            queued,
            waiting,
            held_bytes,
            give_ups: self.give_ups.each_ref().map(|count| count.load(Relaxed)),
        }
    }
}
