use std::time::Duration;

use fake_upstream::Step;
use http::{HeaderMap, Version};
use http_body_util::BodyExt;
use hyper_util::rt::TokioIo;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    time::Instant,
};

use crate::client::{Protocol, Rig, stays_pending, text};

on_both_protocols!(
    status_headers_body_and_trailers,
    bodiless_answers_keep_the_connection,
    delay_and_pause,
    events_arrive_one_by_one,
    upload_is_recorded,
    early_answer,
    ranges,
);

async fn status_headers_body_and_trailers(protocol: Protocol) {
    let step = Step::status(429).header("x-a", "1").header("x-a", 2);
    let step = step.header("connection", "keep-alive").body("slow ");
    let rig = Rig::new(protocol, step.body("down").trailer("grpc-status", "8"));
    let request = rig.request("GET").header("te", "trailers");
    let response = rig.send(request, "").await.unwrap();
    assert_eq!(response.status(), 429);
    assert_eq!(
        Vec::from_iter(response.headers().get_all("x-a")),
        ["1", "2"]
    );
    let body = response.collect().await.unwrap();
    assert_eq!(body.trailers().unwrap()["grpc-status"], "8");
    assert_eq!(body.to_bytes(), "slow down");
}

async fn bodiless_answers_keep_the_connection(protocol: Protocol) {
    let cases = [("HEAD", 200), ("GET", 204), ("GET", 304)];
    let steps = cases.map(|(_, status)| Step::status(status).body("unsent"));
    let rig = Rig::new(protocol, steps);
    for (method, status) in cases {
        let response = rig.send(rig.request(method), "").await.unwrap();
        assert_eq!(response.status(), status);
        assert_eq!(text(response).await, "");
    }
    let ledger = rig.upstream.ledger();
    assert_eq!(ledger.open_connections(), ledger.connections());
}

async fn delay_and_pause(protocol: Protocol) {
    let wait = Duration::from_millis(40);
    let step = Step::ok().delay(wait).body("a").pause(wait).body("b");
    let rig = Rig::new(protocol, step);
    let start = Instant::now();
    let response = rig.get().await.unwrap();
    assert!(start.elapsed() >= wait);
    assert_eq!(text(response).await, "ab");
    assert!(start.elapsed() >= 2 * wait);
}

async fn events_arrive_one_by_one(protocol: Protocol) {
    let step = Step::ok().chunk("data: 1\n\n").pause(Duration::MAX);
    let rig = Rig::new(protocol, step.chunk("data: 2\n\n"));
    let mut response = rig.get().await.unwrap();
    assert!(!response.headers().contains_key("content-length"));
    let event = response.frame().await.unwrap().unwrap();
    assert_eq!(event.into_data().unwrap(), "data: 1\n\n");
    assert!(stays_pending(response.frame()).await);
}

async fn upload_is_recorded(protocol: Protocol) {
    let rig = Rig::new(protocol, Step::ok());
    let start = Instant::now();
    let (mut body, response) = rig.upload();
    body.send_data("aa".into()).await.unwrap();
    body.send_data("bb".into()).await.unwrap();
    let trailers = HeaderMap::from_iter([("x-sum".parse().unwrap(), 4.into())]);
    body.send_trailers(trailers.clone()).await.unwrap();
    drop(body);
    response.await.unwrap();

    let ledger = rig.upstream.ledger();
    let arrival = &ledger.arrivals()[0];
    assert_eq!((arrival.number, arrival.connection), (1, 1));
    assert_eq!(
        arrival.version,
        protocol.pick(Version::HTTP_11, Version::HTTP_2)
    );
    assert_eq!(arrival.method, "PUT");
    assert_eq!(arrival.uri.path_and_query().unwrap(), "/things?sig=s3cr3t");
    assert_eq!(arrival.header("Trailer"), Some("x-sum"));
    assert_eq!(arrival.body, b"aabb");
    assert_eq!(arrival.trailers, trailers);
    assert!(arrival.complete);
    assert!(start <= arrival.time && Some(arrival.time) <= arrival.effect);
}

async fn early_answer(protocol: Protocol) {
    let rig = Rig::new(protocol, Step::status(503).body("busy").early());
    let (mut body, response) = rig.upload();
    body.send_data("aa".into()).await.unwrap();
    assert_eq!(text(response.await.unwrap()).await, "busy");
    assert!(!rig.upstream.ledger().arrivals()[0].complete);

    body.send_data("bb".into()).await.unwrap();
    drop(body);
    let ledger = rig.upstream.wait_until(|l| l.arrivals()[0].complete).await;
    assert_eq!(ledger.arrivals()[0].body, b"aabb");
}

async fn ranges(protocol: Protocol) {
    let file = Step::ok()
        .header("etag", "\"v1\"")
        .body("0123")
        .body("456789");
    let rig = Rig::new(protocol, file.serve_ranges());
    let whole = (200, None, "0123456789");
    let cases = [
        ("bytes=6-", "\"v1\"", (206, Some("bytes 6-9/10"), "6789")),
        ("Bytes = 2-4", "\"v1\"", (206, Some("bytes 2-4/10"), "234")),
        ("bytes=8-99", "\"v1\"", (206, Some("bytes 8-9/10"), "89")),
        ("bytes=-3", "\"v1\"", (206, Some("bytes 7-9/10"), "789")),
        ("bytes=10-", "\"v1\"", (416, Some("bytes */10"), "")),
        ("bytes=-0", "\"v1\"", (416, Some("bytes */10"), "")),
        ("bytes=6-", "\"v0\"", whole),
        ("bytes=6-", "W/\"v1\"", whole),
        ("bytes=4-2", "\"v1\"", whole),
        ("bytes=0-1,4-5", "\"v1\"", whole),
        ("lines=1-", "\"v1\"", whole),
    ];
    for (range, if_range, (status, content_range, body)) in cases {
        let request = rig.request("GET").header("range", range);
        let request = request.header("if-range", if_range);
        let response = rig.send(request, "").await.unwrap();
        assert_eq!(response.status(), status, "{range}");
        let sent = response.headers().get("content-range");
        assert_eq!(sent.map(|value| value.to_str().unwrap()), content_range);
        assert_eq!(text(response).await, body);
    }
}

#[tokio::test]
async fn upgraded_connection_echoes() {
    let step = Step::status(101).header("connection", "upgrade");
    let rig = Rig::new(Protocol::Http1, step.header("upgrade", "websocket"));
    let request = rig.request("GET").header("connection", "upgrade");
    let response = rig.send(request.header("upgrade", "websocket"), "");
    let upgraded = hyper::upgrade::on(response.await.unwrap()).await.unwrap();
    let mut socket = TokioIo::new(upgraded);
    socket.write_u32(7).await.unwrap();
    assert_eq!(socket.read_u32().await.unwrap(), 7);
}
