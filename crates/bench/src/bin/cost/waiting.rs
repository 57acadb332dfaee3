//! The memory that a call holds while it waits for its retry.

use std::{future::ready, hint::black_box, time::Duration};

use futures_util::FutureExt;
use http::{StatusCode, header::RETRY_AFTER};
use tokio::runtime;
use tower::{BoxError, Layer, Service, ServiceExt, service_fn};
use tower_http_retry::{Backoff, RetryLayer};

use crate::{
    rig::table::{self, whole},
    valgrind::heap_per_call,
    workload::{Answer, Shape, answer},
};

const CALLS: usize = 1_000;

pub(crate) fn report() -> Result<(), BoxError> {
    table::head(
        "Memory of a waiting GET",
        &[
            "Waiting for",
            "Bytes in all",
            "Less its failed response",
            "Less its request too",
        ],
    );
    let request = heap_per_call(&["hold", "requests"], CALLS)?;
    let response = heap_per_call(&["hold", "responses"], CALLS)?;
    for (reason, label) in [
        ("backoff", "Its backoff"),
        ("budget", "The retry budget"),
        ("hint", "The end of a 429's `Retry-After`"),
    ] {
        let all = heap_per_call(&["hold", reason], CALLS)?;
        table::row(
            label,
            &[all, all - response, all - response - request].map(whole),
        );
    }
    Ok(())
}

/// Brings `calls` calls to a wait, all at once. Or holds only their requests or responses.
pub(crate) fn hold(reason: &str, calls: usize) -> Result<(), BoxError> {
    let unavailable = || answer(StatusCode::SERVICE_UNAVAILABLE);
    let (backoff, failure): (_, fn() -> Answer) = match reason {
        "backoff" => (Duration::from_secs(1), unavailable),
        "budget" => (Duration::ZERO, unavailable),
        "hint" => (Duration::ZERO, rate_limited),
        "requests" => return keep(|| Shape::Get.request(), calls),
        "responses" => return keep(unavailable, calls),
        _ => return Err("hold takes backoff, budget, hint, requests or responses".into()),
    };
    let layer = RetryLayer::builder()
        .backoff(Backoff::fixed(backoff))
        .build();
    let mut service = layer.layer(service_fn(move |_| ready(Ok::<_, BoxError>(failure()))));

    // The clock stands still, so no wait ends however slowly valgrind runs.
    let runtime = runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()?;
    runtime.block_on(async {
        // All are sent before any answer is seen, or the pacer would keep the later ones back.
        let mut futures = Vec::with_capacity(calls);
        for _ in 0..calls {
            futures.push(Box::pin(service.ready().await?.call(Shape::Get.request())));
        }
        futures.retain_mut(|future| future.now_or_never().is_none());
        // The first few spend the budget's tokens, and fail.
        match layer.counters().waiting {
            waiting if waiting + 50 >= calls => Ok(()),
            waiting => Err(format!("only {waiting} of {calls} calls wait").into()),
        }
    })
}

fn keep<T>(make: impl Fn() -> T, count: usize) -> Result<(), BoxError> {
    black_box((0..count).map(|_| make()).collect::<Vec<_>>());
    Ok(())
}

fn rate_limited() -> Answer {
    let mut response = answer(StatusCode::TOO_MANY_REQUESTS);
    response.headers_mut().insert(RETRY_AFTER, 5.into());
    response
}
