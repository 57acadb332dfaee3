//! Failures before a request is sent, and some that only look so.

use std::io;

use fake_upstream::{FakeUpstream, Step};
use http::{Request, Uri};
use hyper_util::{
    client::legacy::{
        Client,
        connect::{
            Connect, HttpConnector,
            proxy::{SocksV5, Tunnel},
        },
    },
    rt::{TokioExecutor, TokioIo},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};
use tonic::transport::Endpoint;
use tower::{BoxError, Layer, ServiceBuilder, service_fn};
use tower_http_retry::{Error, Failure, NotSent, Report, ReqwestService, RetryLayer};

use crate::{mock::*, quick};

/// A proxy that gives these answers on each connection, one for each message, and forwards nothing.
async fn proxy(answers: &'static [&'static [u8]]) -> Uri {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let uri = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        while let Ok((mut stream, _)) = listener.accept().await {
            for answer in answers {
                assert_ne!(stream.read(&mut [0; 1024]).await.unwrap(), 0);
                stream.write_all(answer).await.unwrap();
            }
        }
    });
    uri.parse().unwrap()
}

fn summary(report: &Report) -> (u32, Option<Failure>) {
    assert!(!report.may_have_applied());
    (report.attempts(), report.failure())
}

const HOPELESS: (u32, Option<Failure>) = (1, Some(Failure::Permanent));
const PASSING: (u32, Option<Failure>) = (4, Some(Failure::Transient));

async fn through(
    connector: impl Connect + Clone + Send + Sync + 'static,
) -> (u32, Option<Failure>) {
    let client = Client::builder(TokioExecutor::new()).build(connector);
    let request = Request::post("http://127.0.0.1:1/").body("12 EUR".to_owned());
    summary(report(
        &quick().layer(client).oneshot(request.unwrap()).await,
    ))
}

#[tokio::test]
async fn a_tunnel_that_wants_credentials_gets_one_attempt() {
    let tunnel = |proxy| Tunnel::new(proxy, HttpConnector::new());
    let locked = proxy(&[b"HTTP/1.1 407 Proxy Authentication Required\r\n\r\n"]).await;
    assert_eq!(through(tunnel(locked)).await, HOPELESS);
    let cut_off = proxy(&[b"HTTP/1.1 502 Bad Gateway\r\n\r\n"]).await;
    assert_eq!(through(tunnel(cut_off)).await, PASSING);
}

#[tokio::test]
async fn so_does_a_socks_proxy_that_refuses_for_good() {
    const BAD_PASSWORD: &[&[u8]] = &[&[5, 2], &[1, 1]];
    const NOT_ALLOWED: &[&[u8]] = &[&[5, 2], &[1, 0], &[5, 2, 0, 1, 0, 0, 0, 0, 0, 0]];
    const UNREACHABLE: &[&[u8]] = &[&[5, 2], &[1, 0], &[5, 4, 0, 1, 0, 0, 0, 0, 0, 0]];
    for (answers, expected) in [
        (BAD_PASSWORD, HOPELESS),
        (NOT_ALLOWED, HOPELESS),
        (UNREACHABLE, PASSING),
    ] {
        let socks = SocksV5::new(proxy(answers).await, HttpConnector::new());
        let socks = socks.with_auth("user".into(), "password".into());
        assert_eq!(through(socks).await, expected, "{answers:?}");
    }
}

#[tokio::test]
async fn tonics_failure_to_connect_is_unsent() {
    for (kind, expected) in [
        (io::ErrorKind::HostUnreachable, PASSING),
        (io::ErrorKind::InvalidData, HOPELESS),
    ] {
        let connector =
            service_fn(move |_| async move { Err::<TokioIo<TcpStream>, _>(io::Error::from(kind)) });
        let channel =
            Endpoint::from_static("http://api.test").connect_with_connector_lazy(connector);
        let request = Request::post("/Shop/Pay").body(tonic::body::Body::empty());
        let answer = quick().layer(channel).oneshot(request.unwrap()).await;
        assert_eq!(summary(report(&answer)), expected, "{kind}");
    }
}

async fn not_sent(source: fn() -> BoxError) -> (u32, Option<Failure>) {
    let stack = ServiceBuilder::new()
        .layer(RetryLayer::new())
        .filter(move |_: Request<Body>| Err::<Request<Body>, _>(NotSent::new(source())))
        .service(Mock::new([status(200)]));
    summary(report(&stack.oneshot(post()).await))
}

#[tokio::test(start_paused = true)]
async fn a_layer_beneath_can_say_that_it_sent_nothing() {
    assert_eq!(not_sent(|| "no token yet".into()).await, PASSING);
    assert_eq!(not_sent(|| "bad certificate".into()).await, HOPELESS);
}

#[tokio::test(start_paused = true)]
async fn even_if_its_own_call_for_a_token_may_have_run() {
    let fetch_token = async |_: Request<Body>| -> Result<Request<Body>, NotSent> {
        let answer = Mock::new([reset()]).send(&RetryLayer::new(), post()).await;
        let error: Error = answer.unwrap_err();
        Err(NotSent::new(error))
    };
    let stack = ServiceBuilder::new()
        .layer(RetryLayer::new())
        .filter_async(fetch_token)
        .service(Mock::new([status(200)]));
    assert_eq!(summary(report(&stack.oneshot(post()).await)), PASSING);
}

#[tokio::test]
async fn a_location_that_reqwest_cannot_follow_comes_after_the_request_ran() {
    for location in ["http://[::1", "app://done", "mailto:a@b"] {
        let upstream = FakeUpstream::start([Step::status(303).header("location", location)]);
        let builder = reqwest::Client::builder().no_proxy();
        let transport = ReqwestService::new(builder, Default::default()).unwrap();
        let request = transport.client().post(upstream.url("/")).body("12 EUR");
        match quick().layer(transport).send(request).await {
            Ok(response) => assert_eq!(response.status(), 303),
            Err(error) => assert_eq!(error.report().failure(), Some(Failure::OutcomeUnknown)),
        }
        assert_eq!(upstream.ledger().arrivals().len(), 1);
    }
}
