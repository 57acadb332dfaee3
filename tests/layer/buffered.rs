//! `RetryLayer::buffered`, over a service that is not `Clone`.

use std::{io, sync::mpsc, time::Duration};

use bytes::Bytes;
use futures_util::stream;
use http::{Request, Response};
use reqwest::Body;
use tower::{BoxError, Layer, Service, ServiceExt, service_fn};
use tower_http_retry::{Error, ErrorKind, RetryLayer};

/// Sends a PUT that always gets 503. Gives the kind of any error, and each attempt's body.
async fn put(body: Body) -> (Option<ErrorKind>, Vec<Vec<u8>>) {
    let (bodies, received) = mpsc::channel();
    let service = service_fn(move |request: Request<Body>| {
        bodies
            .send(request.body().as_bytes().unwrap().to_vec())
            .unwrap();
        async { Ok::<_, BoxError>(Response::builder().status(503).body(String::new())?) }
    });
    let layer = RetryLayer::builder()
        .max_attempts(2)
        .deadline(Duration::from_secs(10))
        .build();
    let request = Request::put("http://example.test/").body(body).unwrap();
    let result = layer
        .buffered()
        .layer(service.boxed())
        .oneshot(request)
        .await;
    let kind = result
        .err()
        .map(|error| Error::find(&*error).unwrap().kind());
    (kind, received.try_iter().collect())
}

#[tokio::test(start_paused = true)]
async fn each_attempt_gets_the_whole_body() {
    let chunks = stream::iter(["one ", "two"].map(Ok::<_, io::Error>));
    let expected = vec![b"one two".to_vec(); 2];
    assert_eq!(put(Body::wrap_stream(chunks)).await, (None, expected));
}

#[tokio::test(start_paused = true)]
async fn a_body_that_fails_or_stalls_is_not_sent() {
    let failing = stream::iter([Ok("half"), Err(io::Error::other("disk"))]);
    let failed = put(Body::wrap_stream(failing)).await;
    assert_eq!(failed, (Some(ErrorKind::RequestBody), vec![]));

    let stalled = put(Body::wrap_stream(stream::pending::<io::Result<Bytes>>())).await;
    assert_eq!(stalled, (Some(ErrorKind::Deadline), vec![]));
}

#[tokio::test(start_paused = true)]
async fn a_stalled_upload_or_an_unpolled_call_stops_no_other() -> Result<(), BoxError> {
    let service =
        service_fn(async |_: Request<Body>| Ok::<_, BoxError>(Response::new(String::new())));
    let mut client = RetryLayer::new().buffered().layer(service.boxed());
    let stalled = Body::wrap_stream(stream::pending::<io::Result<Bytes>>());
    tokio::spawn(client.ready().await?.call(Request::new(stalled)));
    let _unpolled = client.ready().await?.call(Request::default());

    let call = client.oneshot(Request::default());
    tokio::time::timeout(Duration::from_secs(1), call).await??;
    Ok(())
}
