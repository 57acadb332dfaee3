//! A batch against a real rate limiter.

use bench::nginx::{CALLS, Limit, batch};

async fn all_succeed(hint: bool) {
    let outcome = batch(Limit {
        rate: 100,
        burst: 20,
        hint,
    })
    .await
    .unwrap();
    assert!(outcome.refusals > 0, "the limit was never reached");
    assert_eq!(outcome.succeeded, CALLS);
}

#[tokio::test]
#[ignore = "needs nginx"]
async fn a_batch_succeeds_with_retry_after() {
    all_succeed(true).await;
}

#[tokio::test]
#[ignore = "needs nginx"]
async fn a_batch_succeeds_without_retry_after() {
    all_succeed(false).await;
}
