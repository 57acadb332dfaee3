//! reqwest, through `ReqwestService` and `Retry::send`.

use std::{error::Error, io, iter, time::Duration};

use fake_upstream::{FakeUpstream, Script, Step};
use futures_util::stream;
use http::Extensions;
use reqwest::{Body, Client, ClientBuilder, redirect::Policy};
use tower::{Layer, ServiceBuilder};
use tower_http_retry::{BodyFactory, Deadline, ErrorKind, Failure, Report, ReqwestService, Retry};

use crate::quick;

fn clients_with(builder: ClientBuilder, redirects: Policy) -> (Client, Retry<ReqwestService>) {
    let transport = ReqwestService::new(builder.no_proxy(), redirects).unwrap();
    (transport.client().clone(), quick().build().layer(transport))
}

fn clients() -> (Client, Retry<ReqwestService>) {
    clients_with(Client::builder(), Policy::default())
}

fn redirect(status: u16, location: &str) -> Step {
    Step::status(status).header("location", location)
}

fn streamed(chunks: Vec<io::Result<Vec<u8>>>) -> Body {
    Body::wrap_stream(stream::iter(chunks))
}

fn with(extension: impl Clone + Send + Sync + 'static) -> Extensions {
    let mut extensions = Extensions::new();
    extensions.insert(extension);
    extensions
}

#[tokio::test]
async fn the_response_has_its_url_length_peer_and_report() {
    let upstream = FakeUpstream::start([Step::status(503), Step::status(404).body("gone")]);
    let (http, retry) = clients();
    let url = upstream.url("/a?b=c#d");
    let response = tokio::spawn(retry.send(http.get(&url)))
        .await
        .unwrap()
        .unwrap();
    assert_eq!(response.url().as_str(), url);
    assert_eq!(response.content_length(), Some(4));
    assert_eq!(response.remote_addr(), Some(upstream.addr()));
    assert_eq!(response.extensions().get().map(Report::attempts), Some(2));
    assert!(response.error_for_status_ref().is_err());
    assert_eq!(response.text().await.unwrap(), "gone");
}

#[tokio::test]
async fn reqwests_own_retries_add_no_attempts() {
    let upstream = FakeUpstream::start(Step::refuse_stream());
    let builder = Client::builder().http2_prior_knowledge();
    let (http, retry) = clients_with(builder, Policy::default());
    let error = retry
        .send(http.put(upstream.url("/")).body("file"))
        .await
        .unwrap_err();
    assert_eq!(
        (
            error.report().attempts(),
            upstream.ledger().arrivals().len()
        ),
        (4, 4)
    );
}

#[tokio::test]
async fn a_redirect_is_followed_with_its_body_or_not_as_the_policy_says() {
    for (policy, status, path) in [
        (Policy::default(), 200, "/new"),
        (Policy::none(), 307, "/old"),
    ] {
        let upstream = FakeUpstream::start([Step::status(429), redirect(307, "/new"), Step::ok()]);
        let (http, retry) = clients_with(Client::builder(), policy);
        let response = retry
            .send(http.post(upstream.url("/old")).body("pay"))
            .await
            .unwrap();
        assert_eq!(
            (response.status().as_u16(), response.url().path()),
            (status, path)
        );
        assert!(
            upstream
                .ledger()
                .arrivals()
                .iter()
                .all(|arrival| arrival.body == b"pay")
        );
    }
}

#[tokio::test]
async fn a_redirect_loop_gets_one_attempt() {
    let upstream = FakeUpstream::start(redirect(302, "/"));
    let (http, retry) = clients_with(Client::builder(), Policy::limited(2));
    let error = retry.send(http.get(upstream.url("/"))).await.unwrap_err();
    assert_eq!(
        (
            error.report().attempts(),
            upstream.ledger().arrivals().len()
        ),
        (1, 3)
    );
}

async fn assert_outcome_unknown_after_redirect_to(location: &str) {
    let payments = FakeUpstream::start(redirect(303, location).effect(true));
    let (http, retry) = clients();
    let report = match retry.send(http.post(payments.url("/")).body("pay")).await {
        Ok(response) => response.extensions().get::<Report>().unwrap().clone(),
        Err(error) => error.report().clone(),
    };
    assert_eq!(report.failure(), Some(Failure::OutcomeUnknown), "{report}");
    assert_eq!(payments.ledger().effects().len(), 1);
}

#[tokio::test]
async fn a_refusal_after_a_redirect_does_not_make_a_post_look_unsent() {
    for refusal in [
        Step::refuse_connections(Duration::MAX),
        Step::status(429),
        Step::status(503).header("retry-after", "0"),
        Step::status(500).header("x-should-retry", "true"),
        Step::status(404),
    ] {
        let receipts = FakeUpstream::start(refusal);
        assert_outcome_unknown_after_redirect_to(&receipts.url("/")).await;
    }
}

#[tokio::test]
async fn a_redirect_that_cannot_be_followed_does_not_make_a_post_look_unsent() {
    assert_outcome_unknown_after_redirect_to("app://127.0.0.1/done").await;
}

#[tokio::test]
async fn a_post_that_cannot_connect_is_unsent() {
    let upstream = FakeUpstream::start(Step::refuse_connections(Duration::MAX));
    let (http, retry) = clients();
    let error = retry.send(http.post(upstream.url("/"))).await.unwrap_err();
    assert_eq!(
        (error.kind(), error.report().attempts()),
        (ErrorKind::Connect, 4)
    );
    assert!(!error.report().may_have_applied());
}

#[tokio::test]
async fn a_stream_is_sent_again_with_the_length_that_a_form_declares() {
    let upstream = FakeUpstream::start([Step::status(503), Step::reset_after(3), Step::ok()]);
    let (http, retry) = clients();
    let parts = ["--b\r\n\r\n", "file", "\r\n--b--"].map(|part| Ok(part.into()));
    let request = http.put(upstream.url("/")).header("content-length", 18);
    let response = retry.send(request.body(streamed(parts.into()))).await;
    assert_eq!(response.unwrap().status(), 200);
    assert_eq!(
        upstream.ledger().arrivals()[2].body,
        b"--b\r\n\r\nfile\r\n--b--"
    );
}

#[tokio::test]
async fn a_factory_opens_a_long_stream_again() {
    let upstream =
        FakeUpstream::start(Script::new([Step::status(503), Step::ok()]).discard_bodies());
    let (http, retry) = clients();
    let open = || streamed((0..3).map(|_| Ok(vec![7; 1 << 20])).collect());
    let request = http.put(upstream.url("/")).body(open());
    let response = retry.send_with(request, with(BodyFactory::new(open))).await;
    assert_eq!(response.unwrap().status(), 200);
    assert_eq!(upstream.ledger().arrivals()[1].body_len, 3 << 20);
}

#[tokio::test]
async fn a_stream_that_fails_gets_one_attempt() {
    let upstream = FakeUpstream::start(Step::ok());
    let (http, retry) = clients();
    let body = streamed(vec![
        Ok(vec![7]),
        Err(io::ErrorKind::ConnectionReset.into()),
    ]);
    let error = retry
        .send(http.put(upstream.url("/")).body(body))
        .await
        .unwrap_err();
    assert_eq!(
        (error.kind(), error.report().attempts()),
        (ErrorKind::RequestBody, 1)
    );
}

#[tokio::test]
async fn a_cut_download_resumes_over_other_layers() {
    let file = Step::ok()
        .header("etag", "\"1\"")
        .body("0123456789")
        .serve_ranges();
    let upstream = FakeUpstream::start(file.cut_after(4));
    let (http, retry) = clients();
    let stack = ServiceBuilder::new()
        .layer(quick().build())
        .concurrency_limit(1);
    let retry = stack
        .timeout(Duration::from_secs(60))
        .service(retry.into_inner());
    let text = tokio::spawn(async move {
        let response = retry.send(http.get(upstream.url("/"))).await.unwrap();
        response.text().await.unwrap()
    });
    assert_eq!(text.await.unwrap(), "0123456789");
}

#[tokio::test]
async fn reqwests_timeout_is_for_an_attempt_and_a_deadline_for_the_call() {
    let upstream = FakeUpstream::start(Step::stall());
    let (http, retry) = clients();
    let short = Duration::from_millis(20);
    let error = retry
        .send(http.get(upstream.url("/")).timeout(short))
        .await
        .unwrap_err();
    assert_eq!(
        (error.kind(), error.report().attempts()),
        (ErrorKind::AttemptTimeout, 4)
    );

    let call = retry.send_with(http.get(upstream.url("/")), with(Deadline::after(short)));
    assert_eq!(call.await.unwrap_err().kind(), ErrorKind::Deadline);
}

#[tokio::test]
async fn a_request_that_cannot_be_built_is_permanent_and_unsent() {
    let upstream = FakeUpstream::start(Step::ok());
    let (http, retry) = clients();
    for request in [
        http.post("no url"),
        http.post("ftp://127.0.0.1/"),
        http.post(upstream.url("/")).header("a", "\n"),
    ] {
        let error = retry.send(request).await.unwrap_err();
        assert_eq!(error.report().failure(), Some(Failure::Permanent));
        assert!(!error.report().may_have_applied());
    }
}

#[tokio::test]
async fn no_error_shows_a_secret() {
    for step in [
        Step::reset(),
        Step::refuse_connections(Duration::MAX),
        redirect(302, "/?sig=s3cr3t"),
        redirect(302, "ftp://127.0.0.1/?sig=s3cr3t"),
    ] {
        let upstream = FakeUpstream::start(step);
        let (http, retry) = clients();
        let url = format!("http://me:s3cr3t@{}/?sig=s3cr3t", upstream.addr());
        let error = retry
            .send(http.get(url).bearer_auth("s3cr3t"))
            .await
            .unwrap_err();
        for cause in iter::successors(Some(&error as &dyn Error), |&cause| cause.source()) {
            let text = format!("{cause} {cause:?} {retry:?}");
            assert!(!text.contains("s3cr3t"), "{text}");
        }
    }
}

#[tokio::test]
async fn a_layer_beneath_may_change_the_response_body() {
    let upstream = FakeUpstream::start([Step::status(503), Step::ok().body("traced")]);
    let transport = ReqwestService::new(Client::builder().no_proxy(), Policy::default()).unwrap();
    let request = transport.client().get(upstream.url("/"));
    let retry = ServiceBuilder::new()
        .layer(quick().build())
        .layer(tower_http::trace::TraceLayer::new_for_http())
        .service(transport);
    let response = tokio::spawn(retry.send(request)).await.unwrap().unwrap();
    assert_eq!(response.text().await.unwrap(), "traced");
}
