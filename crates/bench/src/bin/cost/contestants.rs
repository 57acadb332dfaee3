//! Each way of making a healthy call.

use futures_util::{FutureExt, future::BoxFuture};
use tower::{BoxError, Layer};
use tower_http_retry::{Deadline, RetryBuilder, RetryLayer};

#[cfg(feature = "peers")]
use crate::peers;
use crate::{
    tower_parts,
    workload::{ATTEMPT_TIMEOUT, DEADLINE, Shape, drive, healthy},
};

pub(crate) struct Contestant {
    pub(crate) name: &'static str,
    pub(crate) label: &'static str,
    /// The contestant that does the same without retries.
    pub(crate) base: &'static str,
    pub(crate) run: fn(Shape, usize) -> BoxFuture<'static, Result<(), BoxError>>,
}

fn timed() -> RetryBuilder {
    RetryLayer::builder().attempt_timeout(ATTEMPT_TIMEOUT)
}

/// The layer with the same two timeouts as the equivalent stack.
pub(crate) fn layer() -> RetryLayer {
    timed().deadline(DEADLINE).build()
}

pub(crate) const CONTESTANTS: &[Contestant] = &[
    Contestant {
        name: "bare",
        label: "Bare service (the whole call)",
        base: "bare",
        run: |shape, calls| drive(healthy(), move || shape.request(), calls).boxed(),
    },
    Contestant {
        name: "layer",
        label: "**This layer**, deadline on the builder",
        base: "bare",
        run: |shape, calls| drive(layer().layer(healthy()), move || shape.request(), calls).boxed(),
    },
    Contestant {
        name: "layer-request",
        label: "**This layer**, `Deadline` on the request",
        base: "bare",
        run: |shape, calls| {
            let request = move || {
                let mut request = shape.request();
                request.extensions_mut().insert(Deadline::after(DEADLINE));
                request
            };
            drive(timed().build().layer(healthy()), request, calls).boxed()
        },
    },
    Contestant {
        name: "layer-new",
        label: "**This layer**, `RetryLayer::new()`",
        base: "bare",
        run: |shape, calls| {
            let service = RetryLayer::new().layer(healthy());
            drive(service, move || shape.request(), calls).boxed()
        },
    },
    Contestant {
        name: "stack",
        label: "Equivalent stack of tower's parts",
        base: "bare",
        run: |shape, calls| {
            drive(tower_parts::equivalent(), move || shape.request(), calls).boxed()
        },
    },
    Contestant {
        name: "minimal",
        label: "Minimal `tower::retry`",
        base: "bare",
        run: |shape, calls| drive(tower_parts::minimal(), move || shape.request(), calls).boxed(),
    },
    #[cfg(feature = "peers")]
    Contestant {
        name: "backon",
        label: "backon",
        base: "bare",
        run: |shape, calls| peers::backon(shape, calls).boxed(),
    },
    #[cfg(feature = "peers")]
    Contestant {
        name: "reqwest",
        label: "Bare reqwest-middleware (the whole call)",
        base: "reqwest",
        run: |shape, calls| peers::reqwest(None, shape, calls).boxed(),
    },
    #[cfg(feature = "peers")]
    Contestant {
        name: "reqwest-retry",
        label: "reqwest-retry",
        base: "reqwest",
        run: |shape, calls| peers::reqwest(Some(peers::reqwest_retry()), shape, calls).boxed(),
    },
    #[cfg(feature = "peers")]
    Contestant {
        name: "middleware",
        label: "**This layer**, as a middleware",
        base: "reqwest",
        run: |shape, calls| {
            let layer = std::sync::Arc::new(RetryLayer::new());
            peers::reqwest(Some(layer), shape, calls).boxed()
        },
    },
];
