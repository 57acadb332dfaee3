//! A generated tonic client over a `Channel`.

use std::time::Duration;

use fake_upstream::{FakeUpstream, Step};
use tonic::{Code, Request, Status, transport::Endpoint};
use tower::{Layer, ServiceBuilder};
use tower_http_retry::{Repeatable, Report};

use crate::{
    quick,
    tonic_example::{
        shop::{Item, Shop, StockClient},
        tea,
    },
};

const MS: Duration = Duration::from_millis(1);

fn failing(failures: impl Into<Vec<Status>>) -> Shop {
    Shop {
        failures: failures.into(),
        ..Shop::default()
    }
}

fn repeatable() -> Request<Item> {
    let mut request = tea();
    request.extensions_mut().insert(Repeatable::Yes);
    request
}

fn pushback(code: Code, millis: &str) -> Status {
    let mut status = Status::new(code, "busy");
    status
        .metadata_mut()
        .insert("grpc-retry-pushback-ms", millis.parse().unwrap());
    status
}

#[tokio::test]
async fn a_status_in_the_head_is_repeated_only_if_that_is_safe_and_may_help() {
    for (status, request, calls) in [
        (Status::unavailable("busy"), repeatable(), 2),
        (Status::unavailable("busy"), tea(), 1),
        (Status::invalid_argument("busy"), repeatable(), 1),
        (pushback(Code::Unavailable, "-1"), repeatable(), 1),
        (pushback(Code::Unavailable, "600000"), repeatable(), 1),
    ] {
        let (shop, channel) = failing([status.clone()]).serve().unwrap();
        let result = StockClient::new(quick().build().layer(channel))
            .reserve(request)
            .await;
        match result {
            Ok(response) => assert_eq!(
                response.extensions().get().map(Report::attempts),
                Some(calls)
            ),
            Err(got) => assert_eq!(
                (got.code(), got.message(), 1),
                (status.code(), "busy", calls)
            ),
        }
        let seen = shop.calls.lock().unwrap();
        assert_eq!(seen.len(), calls as usize);
        assert!(seen.iter().all(|(_, call)| call.get_ref().name == "tea"));
    }
}

#[tokio::test]
async fn pushback_is_waited_out_and_comes_off_the_timeout() {
    let (shop, channel) = failing([pushback(Code::ResourceExhausted, "80")])
        .serve()
        .unwrap();
    let mut request = tea();
    request.set_timeout(60_000 * MS);
    StockClient::new(quick().build().layer(channel))
        .reserve(request)
        .await
        .unwrap();

    let calls = shop.calls.lock().unwrap();
    assert!(calls[1].0 - calls[0].0 >= 80 * MS);
    let micros = |call: &Request<Item>| -> u64 {
        let timeout = call
            .metadata()
            .get("grpc-timeout")
            .unwrap()
            .to_str()
            .unwrap();
        timeout.strip_suffix('u').unwrap().parse().unwrap()
    };
    assert!(micros(&calls[0].1) <= 60_000_000);
    assert!(micros(&calls[1].1) + 80_000 <= micros(&calls[0].1));
}

#[tokio::test]
async fn only_a_deadline_goes_on_the_wire() {
    for (layer, is_sent) in [(quick(), false), (quick().deadline(60_000 * MS), true)] {
        let (shop, channel) = Shop::default().serve().unwrap();
        StockClient::new(layer.build().layer(channel))
            .reserve(tea())
            .await
            .unwrap();
        let calls = shop.calls.lock().unwrap();
        assert_eq!(calls[0].1.metadata().contains_key("grpc-timeout"), is_sent);
    }
}

/// Three timers run out together here: the layer's, the channel's and the server's.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_late_head_is_always_deadline_exceeded() {
    let calls = (0..60).map(|step| {
        // A server each, since one would take so many cancelled streams for an attack.
        let delay = 600_000 * MS;
        let (_, channel) = Shop {
            delay,
            ..Shop::default()
        }
        .serve()
        .unwrap();
        let mut client = StockClient::new(quick().build().layer(channel));
        tokio::spawn(async move {
            let mut request = if step % 2 == 0 { tea() } else { repeatable() };
            request.set_timeout(Duration::from_micros(step * 3_337));
            client.reserve(request).await.unwrap_err()
        })
    });
    for status in futures_util::future::try_join_all(calls).await.unwrap() {
        assert_eq!(status.code(), Code::DeadlineExceeded, "{status:?}");
    }
}

#[tokio::test]
async fn a_late_stream_is_deadline_exceeded() {
    let (_, channel) = Shop::default().serve().unwrap();
    let layer = quick()
        .deadline(60_000 * MS)
        .buffer_response(1 << 20)
        .build();
    let response = StockClient::new(layer.layer(channel)).watch(tea()).await;
    let mut levels = response.unwrap().into_inner();
    assert_eq!(levels.message().await.unwrap().unwrap().count, 3);
    tokio::time::pause();
    assert_eq!(
        levels.message().await.unwrap_err().code(),
        Code::DeadlineExceeded
    );
}

#[tokio::test]
async fn any_call_is_repeated_while_a_lazy_channel_cannot_connect() {
    let level = Step::ok().header("content-type", "application/grpc");
    let level = level
        .body(&b"\0\0\0\0\x02\x08\x05"[..])
        .trailer("grpc-status", "0");
    let upstream = FakeUpstream::start([Step::go_away(), level]);
    let channel = Endpoint::from_shared(upstream.url("/"))
        .unwrap()
        .connect_lazy();
    let layer = quick().build();
    let mut client = StockClient::new(layer.layer(channel));

    upstream.refuse_connections(Duration::MAX);
    let status = client.reserve(tea()).await.unwrap_err();
    assert_eq!(status.code(), Code::Unavailable);
    let error: &tower_http_retry::Error = std::error::Error::source(&status)
        .unwrap()
        .downcast_ref()
        .unwrap();
    assert_eq!(
        (error.report().attempts(), error.report().may_have_applied()),
        (4, false)
    );

    upstream.accept_connections();
    assert_eq!(client.reserve(tea()).await.unwrap().into_inner().count, 5);
    assert_eq!(upstream.ledger().effects().len(), 1);
}

#[tokio::test]
async fn a_lost_response_is_unavailable_and_is_not_repeated() {
    let upstream = FakeUpstream::start(Step::ok().lose_response());
    let channel = Endpoint::from_shared(upstream.url("/"))
        .unwrap()
        .connect_lazy();
    let mut client = StockClient::new(quick().build().layer(channel));
    let status = client.reserve(tea()).await.unwrap_err();
    assert_eq!(status.code(), Code::Unavailable);
    assert!(
        status
            .message()
            .contains("the request may have been applied")
    );
    assert_eq!(upstream.ledger().effects().len(), 1);
}

#[tokio::test]
async fn a_client_over_other_layers_can_be_spawned() {
    let (_, channel) = failing([Status::unavailable("busy")]).serve().unwrap();
    let stack = ServiceBuilder::new()
        .layer(quick().build())
        .concurrency_limit(1);
    let mut client = StockClient::new(stack.timeout(60_000 * MS).service(channel));
    let call = tokio::spawn(async move { client.reserve(repeatable()).await });
    assert_eq!(call.await.unwrap().unwrap().into_inner().count, 2);
}
