use std::time::Duration;

/// How long to wait between attempts, when the server does not say.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Backoff {
    first: Duration,
    cap: Duration,
    jitter: bool,
}

impl Backoff {
    /// Full jitter: each wait is drawn between zero and a ceiling. The ceiling starts at `first`
    /// and doubles after each attempt, but is never more than `cap`.
    pub const fn exponential(first: Duration, cap: Duration) -> Self {
        Self {
            first,
            cap,
            jitter: true,
        }
    }

    /// The same wait each time, with no jitter. Calls that fail together come back together.
    pub const fn fixed(wait: Duration) -> Self {
        Self {
            first: wait,
            cap: wait,
            jitter: false,
        }
    }

    /// The shortest and the longest wait after this many attempts.
    pub(crate) fn range(&self, attempts: u32) -> (Duration, Duration) {
        let doubled = |wait: Duration, _| wait.saturating_mul(2);
        // After 96 doublings even a nanosecond has passed the longest duration.
        let ceiling = (1..attempts.min(97))
            .fold(self.first, doubled)
            .min(self.cap);
        (if self.jitter { Duration::ZERO } else { ceiling }, ceiling)
    }
}

impl Default for Backoff {
    /// Full jitter under ceilings of 0.5, 1, 2 and then 4 s.
    fn default() -> Self {
        Self::exponential(Duration::from_millis(500), Duration::from_secs(4))
    }
}
