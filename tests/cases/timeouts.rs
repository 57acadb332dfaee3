//! Timeouts of the layers beneath.

use std::io;

use bytes::Bytes;
use fake_upstream::{FakeUpstream, Step};
use futures_util::{StreamExt, stream};
use http::{Request, Response, StatusCode};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use tower::{BoxError, ServiceBuilder, service_fn};
use tower_http::timeout::{
    RequestBodyTimeoutLayer, ResponseBodyDeadlineLayer, ResponseBodyTimeoutLayer, TimeoutLayer,
};
use tower_http_retry::{ErrorKind, Outcome, RetryLayer};

use crate::{client, mock::*};

#[tokio::test(start_paused = true)]
async fn a_head_that_times_out_is_retried() {
    let retry = ServiceBuilder::new().layer(RetryLayer::new());
    let mock = || Mock::new([stall(), status(200)]);

    let stack = retry.clone().timeout(secs(1)).service(mock());
    let answer = stack.oneshot(get()).await;
    let first = report(&answer).history()[0].outcome;
    assert_eq!(first, Outcome::Error(ErrorKind::AttemptTimeout));
    assert_eq!(answer.unwrap().status(), 200);

    for code in [StatusCode::REQUEST_TIMEOUT, StatusCode::GATEWAY_TIMEOUT] {
        let timeout = TimeoutLayer::with_status_code(code, secs(1));
        let stack = retry.clone().layer(timeout).service(mock());
        assert_eq!(stack.oneshot(get()).await.unwrap().status(), 200);
    }
}

/// Gives two bytes of `abcd` and stalls, unless it is asked for the other two.
async fn stalling_file(
    request: Request<Body>,
) -> Result<Response<impl http_body::Body<Data = Bytes, Error = io::Error>>, BoxError> {
    let head = Response::builder().header("etag", "\"v1\"");
    let (head, part, stalls) = match request.headers().get("range") {
        None => (head.header("content-length", 4), "ab", 1),
        Some(_) => (
            head.status(206).header("content-range", "bytes 2-3/4"),
            "cd",
            0,
        ),
    };
    let frames = stream::iter([Ok(Frame::data(Bytes::from(part)))]);
    Ok(head.body(StreamBody::new(
        frames.chain(stream::pending().take(stalls)),
    ))?)
}

#[tokio::test(start_paused = true)]
async fn a_response_body_that_times_out_resumes() {
    let retry = ServiceBuilder::new().layer(RetryLayer::new());
    let idle = retry.clone().layer(ResponseBodyTimeoutLayer::new(secs(1)));
    let response = idle.service(service_fn(stalling_file)).oneshot(get()).await;
    assert_eq!(
        response.unwrap().collect().await.unwrap().to_bytes(),
        "abcd"
    );

    let total = retry.layer(ResponseBodyDeadlineLayer::new(secs(1)));
    let response = total
        .service(service_fn(stalling_file))
        .oneshot(get())
        .await;
    assert_eq!(
        response.unwrap().collect().await.unwrap().to_bytes(),
        "abcd"
    );
}

#[tokio::test]
async fn a_request_body_that_times_out_is_a_timeout() {
    let upstream = FakeUpstream::start([Step::ok()]);
    let stack = ServiceBuilder::new()
        .layer(RetryLayer::new())
        .layer(RequestBodyTimeoutLayer::new(millis(10)))
        .map_request(|request: Request<_>| request.map(axum::body::Body::new))
        .service(client(false));
    let silent = axum::body::Body::from_stream(stream::pending::<io::Result<Bytes>>());
    let request = Request::post(upstream.url("/")).body(silent).unwrap();
    let error = stack.oneshot(request).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::AttemptTimeout);
}
