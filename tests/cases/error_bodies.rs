//! What a failed response says of itself.

use std::{
    io::Read,
    sync::{Arc, Mutex},
};

use flate2::{Compression, read::GzEncoder};
use http_body_util::BodyExt;
use tower::{ServiceBuilder, ServiceExt};
use tower_http::decompression::DecompressionLayer;
use tower_http_retry::{Failure, RetryLayer};

use crate::mock::*;

const LIMITED: &str = r#"{"message":"You have exceeded a secondary rate limit."}"#;

fn gzipped(code: u16, plain: &[u8]) -> Reply {
    let mut body = Vec::new();
    let mut encoder = GzEncoder::new(plain, Compression::fast());
    encoder.read_to_end(&mut body).unwrap();
    status(code).header("content-encoding", "gzip").body(body)
}

#[tokio::test(start_paused = true)]
async fn a_compressed_error_is_read_and_reaches_the_caller_whole() {
    let mock = Mock::new([gzipped(403, LIMITED.as_bytes())]);
    let stack = ServiceBuilder::new()
        .layer(DecompressionLayer::new())
        .layer(RetryLayer::builder().max_attempts(2).build())
        .service(mock.clone());
    let response = stack.oneshot(post()).await.unwrap();
    assert!(matches!(mock.times()[..], [_, second] if second >= secs(60)));
    assert_eq!(response.collect().await.unwrap().to_bytes(), LIMITED);
}

#[tokio::test(start_paused = true)]
async fn a_users_rule_sees_a_plain_body_of_bounded_length() {
    let seen = Arc::new(Mutex::new(Vec::new()));
    let log = seen.clone();
    let layer = RetryLayer::builder().retry_if(move |seen| {
        log.lock().unwrap().push(seen.body().to_vec());
        false
    });
    let mock = Mock::new([gzipped(403, &vec![b'a'; 4 << 20])]);
    mock.send(&layer.build(), get()).await.unwrap();
    assert!(*seen.lock().unwrap() == [vec![b'a'; 64 << 10]]);
}

#[tokio::test(start_paused = true)]
async fn anthropics_billing_error_is_out_of_quota() {
    let body = r#"{"type":"error","error":{"type":"billing_error","message":"Add credit."}}"#;
    let mock = Mock::new([status(402).body(body)]);
    let answer = mock.send(&RetryLayer::new(), post()).await;
    assert_eq!(report(&answer).failure(), Some(Failure::OutOfQuota));
}

#[tokio::test(start_paused = true)]
async fn an_unreadable_grpc_status_is_a_failure() {
    for code in ["x", "", "-1", "256"] {
        let call = request("POST").header("content-type", "application/grpc");
        let mock = Mock::new([status(200).header("grpc-status", code)]);
        let answer = mock.send(&RetryLayer::new(), call.empty()).await;
        let failure = report(&answer).failure();
        assert_eq!(failure, Some(Failure::OutcomeUnknown), "{code:?}");
    }
}
