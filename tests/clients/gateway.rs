//! The reverse proxy of `examples/gateway.rs`.

use std::time::Duration;

use axum::body::{Body, Bytes};
use fake_upstream::{FakeUpstream, Script, Step};
use futures_util::stream;
use http::{Request, Response, request::Builder};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};

use crate::gateway_example::{TIME_LEFT, serve};

async fn through(
    script: impl Into<Script>,
    head: Builder,
    body: Body,
) -> (FakeUpstream, Response<Incoming>) {
    let upstream = FakeUpstream::start(script);
    let url = format!(
        "{}{}",
        serve(&upstream).await.unwrap(),
        head.uri_ref().unwrap()
    );
    let caller = Client::builder(TokioExecutor::new()).build_http();
    let response = caller.request(head.uri(url).body(body).unwrap()).await;
    (upstream, response.unwrap())
}

async fn get(script: impl Into<Script>, time_left: &str) -> (FakeUpstream, Response<Incoming>) {
    through(
        script,
        Request::get("/").header(TIME_LEFT, time_left),
        Body::empty(),
    )
    .await
}

fn times_left(upstream: &FakeUpstream) -> Vec<u64> {
    let ledger = upstream.ledger();
    let values = ledger
        .arrivals()
        .iter()
        .flat_map(|arrival| arrival.headers.get_all(TIME_LEFT));
    values
        .map(|value| value.to_str().unwrap().parse().unwrap())
        .collect()
}

#[tokio::test]
async fn a_streamed_upload_is_forwarded_twice_without_its_hop_headers() {
    let head = Request::put("/a?b=c")
        .header("connection", "X-Hop")
        .header("x-hop", "1");
    let body = Body::from_stream(stream::iter(["aa", "bb"].map(Ok::<_, std::io::Error>)));
    let (upstream, response) =
        through([Step::status(502), Step::ok().body("ok")], head, body).await;
    assert_eq!(response.collect().await.unwrap().to_bytes(), "ok");
    let ledger = upstream.ledger();
    assert_eq!(ledger.arrivals().len(), 2);
    for arrival in ledger.arrivals() {
        assert_eq!(arrival.uri, "/a?b=c");
        assert_eq!(arrival.body, b"aabb");
        assert_eq!(arrival.header("x-hop"), None);
    }
}

#[tokio::test]
async fn a_post_whose_response_is_lost_is_a_502_and_runs_once() {
    let lost = Step::status(201).lose_response();
    let (upstream, response) = through(lost, Request::post("/"), "pay".into()).await;
    assert_eq!(response.status(), 502);
    assert_eq!(response.collect().await.unwrap().to_bytes(), Bytes::new());
    let ledger = upstream.ledger();
    assert_eq!(ledger.arrivals().len(), 1);
    assert_eq!(ledger.arrivals()[0].header("idempotency-key"), None);
}

#[tokio::test]
async fn a_hint_goes_to_the_caller() {
    let (upstream, response) = get(Step::status(429).header("retry-after", "3"), "20000").await;
    assert_eq!(response.status(), 429);
    assert_eq!(response.headers()["retry-after"], "3");
    assert_eq!(upstream.ledger().arrivals().len(), 1);
}

#[tokio::test]
async fn a_deadline_that_passes_is_a_504() {
    assert_eq!(get(Step::stall(), "100").await.1.status(), 504);
    let (upstream, response) = get(Step::ok(), "0").await;
    assert_eq!(response.status(), 504);
    assert_eq!(upstream.ledger().connections(), 0);
}

#[tokio::test]
async fn each_attempt_carries_the_time_that_is_left() {
    let slow = Step::status(502).delay(Duration::from_millis(50));
    let (upstream, _) = get([slow, Step::ok()], "20000").await;
    let left = times_left(&upstream);
    assert!(left[0] <= 20_000 && left[1] + 50 <= left[0], "{left:?}");
}

#[tokio::test]
async fn a_caller_cannot_lengthen_the_time() {
    for claim in [
        "3600000",
        "18446744073709551615",
        "99999999999999999999999",
        "-1",
        "NaN",
        "",
    ] {
        let (upstream, response) = get(Step::ok(), claim).await;
        assert_eq!(response.status(), 200);
        assert!(
            matches!(times_left(&upstream)[..], [1..=30_000]),
            "{claim:?}"
        );
    }
}

#[tokio::test]
async fn a_cut_download_reaches_the_caller_whole_or_cut() {
    for (tag, is_whole) in [("\"1\"", true), ("W/\"1\"", false)] {
        let file = Step::ok()
            .header("etag", tag)
            .body("0123")
            .pause(Duration::from_millis(50));
        let file = file.body("456789").serve_ranges();
        let upstream = FakeUpstream::start([file.clone().cut_after(6), file]);
        let caller = reqwest::Client::builder().no_proxy().build().unwrap();
        let url = serve(&upstream).await.unwrap();
        let text = async { caller.get(url).send().await?.text().await }.await;
        assert_eq!(text.ok().as_deref(), is_whole.then_some("0123456789"));
    }
}
