//! A pool of workers under a limit on tokens a minute, where small prompts could starve large ones.

use std::sync::{Arc, Mutex};

use futures_util::{StreamExt, stream};
use http::{Request, Response};
use tokio::time::{Instant, sleep};
use tower::{Layer, service_fn};
use tower_http_retry::RetryLayer;

use crate::mock::{MINUTE, post};

const TOKENS_A_MINUTE: f64 = 60_000.0;

/// How many of 300 prompts, from 16 to 8,192 tokens, are answered.
async fn answered(workers: usize) -> usize {
    // The moment at which the bucket was, or would have been, empty.
    let empty_at = Arc::new(Mutex::new(Instant::now()));
    let api = service_fn(move |request: Request<String>| {
        let (mut empty_at, now) = (empty_at.lock().unwrap(), Instant::now());
        let tokens: f64 = request.body().parse().unwrap();
        let filled_for = now.saturating_duration_since(*empty_at).min(MINUTE);
        let affordable_at = now - filled_for + MINUTE.mul_f64(tokens / TOKENS_A_MINUTE);
        let wait = affordable_at.saturating_duration_since(now);
        let (response, time) = if wait.is_zero() {
            *empty_at = affordable_at;
            (Response::builder(), MINUTE / 30)
        } else {
            let limited = Response::builder().status(429);
            (
                limited.header("retry-after", wait.as_secs() + 1),
                MINUTE / 600,
            )
        };
        async move {
            sleep(time).await;
            response.body(String::new())
        }
    });
    let client = RetryLayer::llm().build().layer(api);
    let calls = stream::iter(0..300).map(|id| {
        let tokens: u32 = 16 << (id * 7 % 10);
        client
            .clone()
            .oneshot(post("/v1/chat/completions", tokens.to_string()))
    });
    let results: Vec<_> = calls.buffer_unordered(workers).collect().await;
    results
        .iter()
        .flatten()
        .filter(|response| response.status() == 200)
        .count()
}

#[tokio::test(start_paused = true)]
async fn no_prompt_is_lost() {
    for workers in [1, 4, 16, 64, 300] {
        assert_eq!(answered(workers).await, 300, "{workers} workers");
    }
}
