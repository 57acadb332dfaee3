//! The user's closures.

use std::{fmt, pin::Pin, sync::Arc};

use bytes::Bytes;
use http::{Request, Response, request::Parts};

use crate::{classify::RetryIf, report::Report};

type OnRequest = dyn Fn(&mut Parts) + Send + Sync;
type Verify = dyn Fn(Request<()>) -> Pin<Box<dyn Future<Output = Verified> + Send>> + Send + Sync;
type OnGiveUp = dyn Fn(&Report) + Send + Sync;

#[derive(Clone, Default)]
pub(crate) struct Hooks {
    pub(crate) on_request: Vec<Arc<OnRequest>>,
    pub(crate) retry_if: Option<Arc<RetryIf>>,
    pub(crate) verify: Option<Arc<Verify>>,
    pub(crate) on_give_up: Option<Arc<OnGiveUp>>,
}

impl fmt::Debug for Hooks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Hooks").finish_non_exhaustive()
    }
}

/// What the [`verify`](crate::RetryBuilder::verify) hook learned about a request.
pub enum Verified {
    /// It took effect. The caller gets this response.
    Applied(Response<Bytes>),
    /// It has not taken effect **and no longer can**, so it is safe to send again. "Not found" is
    /// not enough while the first attempt may still be running.
    NotApplied,
    /// The upstream could not say. The call stops.
    Unknown,
}

impl fmt::Debug for Verified {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Applied(response) => f.debug_tuple("Applied").field(&response.status()).finish(),
            Self::NotApplied => f.write_str("NotApplied"),
            Self::Unknown => f.write_str("Unknown"),
        }
    }
}
