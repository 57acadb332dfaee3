//! A layer's settings, as the builder leaves them.

use std::{fmt, pin::Pin, sync::Arc, time::Duration};

use http::{HeaderName, Request};

use crate::{
    Backoff, Hedge, Report, Seen, Verified, control, decide::Declarations, prepare::KeySettings,
};

pub(crate) type VerifyFuture = Pin<Box<dyn Future<Output = Verified> + Send>>;

type RetryIf = dyn Fn(&Seen<'_>) -> bool + Send + Sync;
type Verify = dyn Fn(Request<()>) -> VerifyFuture + Send + Sync;
type OnGiveUp = dyn Fn(&Report) + Send + Sync;

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub(crate) max_attempts: u32,
    pub(crate) backoff: Backoff,
    pub(crate) max_retry_after: Duration,
    pub(crate) deadline: Option<Duration>,
    pub(crate) max_elapsed: Option<Duration>,
    pub(crate) attempt_timeout: Duration,
    pub(crate) deadline_header: Option<HeaderName>,
    pub(crate) key: KeySettings,
    pub(crate) declarations: Declarations,
    pub(crate) trust_refused_stream: Duration,
    pub(crate) buffer_response: Option<usize>,
    pub(crate) max_queued: usize,
    pub(crate) retry_budget: bool,
    pub(crate) pacer: bool,
    pub(crate) fail_fast: bool,
    pub(crate) hedge: Option<Hedge>,
    pub(crate) retry_if: Option<Hook<RetryIf>>,
    pub(crate) verify: Option<Hook<Verify>>,
    pub(crate) on_give_up: Option<Hook<OnGiveUp>>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            max_attempts: 4,
            backoff: Backoff::default(),
            max_retry_after: Duration::MAX,
            deadline: None,
            max_elapsed: None,
            attempt_timeout: Duration::MAX,
            deadline_header: None,
            key: KeySettings {
                header: HeaderName::from_static("idempotency-key"),
                quoted: false,
                inject: true,
            },
            declarations: Declarations::default(),
            trust_refused_stream: Duration::ZERO,
            buffer_response: None,
            max_queued: 1024,
            retry_budget: true,
            pacer: true,
            fail_fast: false,
            hedge: None,
            retry_if: None,
            verify: None,
            on_give_up: None,
        }
    }
}

impl Settings {
    pub(crate) fn control(&self) -> control::Options {
        control::Options {
            budget: self.retry_budget,
            pacer: self.pacer,
            fail_fast: self.fail_fast,
            hedge: self.hedge,
        }
    }
}

/// A user's closure.
pub(crate) struct Hook<F: ?Sized>(pub(crate) Arc<F>);

impl<F: ?Sized> Clone for Hook<F> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<F: ?Sized> fmt::Debug for Hook<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}
