use std::{fmt, sync::Arc, time::Duration};

use tower::Layer;

use crate::{Backoff, Counters, Retry, RetryBuilder, settings::Settings, shared::Lanes};

/// Retries HTTP calls, safely and in time.
///
/// A layer, its clones and all the services made from them share one retry budget and one pacer
/// for each origin. So make it once, and not for each request.
#[derive(Clone)]
pub struct RetryLayer {
    lanes: Arc<Lanes>,
}

impl RetryLayer {
    /// The defaults: 4 attempts in 120 s, and no repeat that could apply a write twice.
    pub fn new() -> Self {
        Self::with(Settings::default())
    }

    pub(crate) fn with(settings: Settings) -> Self {
        Self {
            lanes: Arc::new(Lanes::new(settings)),
        }
    }

    /// A builder that starts from the defaults.
    pub fn builder() -> RetryBuilder {
        RetryBuilder::default()
    }

    /// A builder for calls that a person waits for: 10 s in all, and 4 s for an attempt, so that
    /// one stalled connection cannot use up the time. Backoff runs from 0.1 s to 1 s.
    pub fn interactive() -> RetryBuilder {
        Self::builder()
            .deadline(Duration::from_secs(10))
            .attempt_timeout(Duration::from_secs(4))
            .backoff(Backoff::exponential(
                Duration::from_millis(100),
                Duration::from_secs(1),
            ))
    }

    /// A builder for jobs that nobody waits for: 8 attempts in 15 minutes, with backoff from 1 s
    /// to 1 minute. It [fails fast](RetryBuilder::fail_fast) once a quota is gone.
    pub fn batch() -> RetryBuilder {
        Self::builder()
            .max_attempts(8)
            .max_elapsed(Duration::from_secs(15 * 60))
            .backoff(Backoff::exponential(
                Duration::from_secs(1),
                Duration::from_secs(60),
            ))
            .fail_fast(true)
    }

    /// A builder for gateways, whose callers retry too: two attempts at most 0.1 s apart, no key
    /// of its own and no pacer. A response that asks for a wait goes straight to the caller.
    pub fn proxy() -> RetryBuilder {
        let backoff = Duration::from_millis(100);
        Self::builder()
            .max_attempts(2)
            .backoff(Backoff::exponential(backoff, backoff))
            // Set outright, so that a caller's long deadline cannot lift it.
            .max_elapsed(Duration::from_secs(120))
            .max_retry_after(Duration::ZERO)
            .inject_key(false)
            .pacer(false)
    }

    /// Reads the counters of this layer and all its services, to export as metrics.
    pub fn counters(&self) -> Counters {
        self.lanes.counters()
    }
}

impl Default for RetryLayer {
    fn default() -> Self {
        Self::new()
    }
}

impl<S> Layer<S> for RetryLayer {
    type Service = Retry<S>;

    fn layer(&self, inner: S) -> Retry<S> {
        Retry::new(inner, self.lanes.clone())
    }
}

impl fmt::Debug for RetryLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RetryLayer")
            .field(&self.lanes.shared.settings)
            .finish()
    }
}
