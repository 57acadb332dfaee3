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
        let factor = 2_u128.saturating_pow(attempts.saturating_sub(1));
        let nanos = self.first.as_nanos().saturating_mul(factor);
        let ceiling = Duration::from_nanos_u128(nanos.min(self.cap.as_nanos()));
        (if self.jitter { Duration::ZERO } else { ceiling }, ceiling)
    }
}

impl Default for Backoff {
    /// Full jitter under ceilings of 0.5, 1, 2 and then 4 s.
    fn default() -> Self {
        Self::exponential(Duration::from_millis(500), Duration::from_secs(4))
    }
}
