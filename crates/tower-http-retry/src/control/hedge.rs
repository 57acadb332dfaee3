//! When an attempt has run long enough to be worth a second copy.

use std::{collections::VecDeque, time::Duration};

use tokio::time::Instant;

use super::table::Entry;

const SAMPLES: usize = 256;
/// The percentile is worked out each time this many samples have come, and is unknown till then.
const BATCH: usize = 20;
const FORGET_AFTER: Duration = Duration::from_secs(300);
/// The timer's resolution. Without it, an origin that always takes the same time would tie.
const MARGIN: Duration = Duration::from_millis(1);

/// Adaptive hedging: a slow call is sent a second time, and the first good answer wins.
///
/// A call is slow once it has run longer than 95% of the recent calls to its origin, so hedging
/// adds about 5% to the load. Only idempotent calls whose body is complete are hedged. Each hedge
/// is paid for from the retry budget, and none is sent while the origin is being paced.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Hedge {}

/// The recent latencies of one origin.
#[derive(Debug)]
pub(super) struct Latencies {
    micros: VecDeque<u32>,
    unsorted: usize,
    threshold: Option<Duration>,
    updated: Instant,
}

impl Latencies {
    pub(super) fn threshold(&self) -> Option<Duration> {
        self.threshold
    }

    pub(super) fn record(&mut self, took: Duration, by_hedge: bool, now: Instant) {
        // A hedge that wins stands for the attempt that it beat, which is never heard of again.
        // Leaving those out would drag the threshold down.
        let head_start = self.threshold.filter(|_| by_hedge).unwrap_or_default();
        if self.micros.len() == SAMPLES {
            self.micros.pop_front();
        }
        self.micros.push_back(
            took.saturating_add(head_start)
                .as_micros()
                .try_into()
                .unwrap_or(u32::MAX),
        );
        self.updated = now;
        self.unsorted += 1;
        if self.unsorted == BATCH {
            self.unsorted = 0;
            let mut micros: Vec<u32> = self.micros.iter().copied().collect();
            let rank = (micros.len() - 1) * 95 / 100;
            let percentile = *micros.select_nth_unstable(rank).1;
            self.threshold = Some(Duration::from_micros(percentile.into()) + MARGIN);
        }
    }
}

impl Entry for Latencies {
    fn new(now: Instant) -> Self {
        Self {
            micros: VecDeque::new(),
            unsorted: 0,
            threshold: None,
            updated: now,
        }
    }

    fn is_expired(&self, now: Instant) -> bool {
        now >= self.updated + FORGET_AFTER
    }
}
