//! Other retry crates. Neither has a deadline, a key or a budget, so neither pays for one.

use std::{mem, sync::Arc};

use backon::{ExponentialBuilder, Retryable};
use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};
use http::{Extensions, Response};
use http_body_util::Full;
use reqwest::ResponseBuilderExt;
use reqwest_middleware::{ClientBuilder, Middleware, Next};
use reqwest_retry::{RetryTransientMiddleware, policies::ExponentialBackoff};
use tower::BoxError;

use crate::workload::{Answer, RETRIES, Shape, read, respond};

/// backon retries a closure, which has to clone the request that it was handed.
pub(crate) async fn backon(shape: Shape, calls: usize) -> Result<(), BoxError> {
    let backoff = ExponentialBuilder::new().with_max_times(RETRIES as usize);
    for _ in 0..calls {
        let request = shape.request();
        let attempt = || respond(request.clone());
        read(attempt.retry(backoff).await?).await?;
    }
    Ok(())
}

/// A reqwest-middleware client whose last middleware answers in place of the network.
pub(crate) async fn reqwest(
    retry: Option<Arc<dyn Middleware>>,
    shape: Shape,
    calls: usize,
) -> Result<(), BoxError> {
    let client = ClientBuilder::new(reqwest::Client::new());
    let client = retry.into_iter().fold(client, ClientBuilder::with_arc);
    let client = client.with(upstream).build();
    for _ in 0..calls {
        let request = shape.request().map(into_bytes).try_into()?;
        read(Response::from(client.execute(request).await?)).await?;
    }
    Ok(())
}

pub(crate) fn reqwest_retry() -> Arc<dyn Middleware> {
    let backoff = ExponentialBackoff::builder().build_with_max_retries(RETRIES);
    Arc::new(RetryTransientMiddleware::new_with_policy(backoff))
}

fn into_bytes(body: Full<Bytes>) -> Bytes {
    body.into_inner().unwrap_or_default()
}

fn upstream<'a>(
    request: reqwest::Request,
    _: &'a mut Extensions,
    _: Next<'a>,
) -> BoxFuture<'a, reqwest_middleware::Result<reqwest::Response>> {
    let url = request.url().clone();
    let at_url = |answer: Result<Answer, BoxError>| {
        let (mut head, body) = answer.expect("it is healthy").into_parts();
        let mut at_url = Response::builder().url(url);
        head.extensions = at_url.extensions_mut().map(mem::take).unwrap_or_default();
        Ok(Response::from_parts(head, into_bytes(body)).into())
    };
    respond(request).map(at_url).boxed()
}
