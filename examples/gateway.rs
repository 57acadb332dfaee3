//! A reverse proxy in axum, on the `proxy()` preset.
//!
//! `cargo run --example gateway` starts it before a fake upstream and sends a few calls through.

use std::time::Duration;

use axum::{
    Router,
    body::Body,
    extract::{Request, State},
    response::{IntoResponse, Response},
};
use fake_upstream::{FakeUpstream, Step};
use http::{HeaderMap, HeaderName, StatusCode, Uri, header, uri::Authority};
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::TokioExecutor,
};
use tokio::net::TcpListener;
use tower::{BoxError, Layer};
use tower_http_retry::{Deadline, Retry, RetryLayer};

/// The whole milliseconds that a caller will still wait.
pub(crate) const TIME_LEFT: HeaderName = HeaderName::from_static("x-time-left-ms");
/// The most that any call gets, so that a caller's header can only shorten the time.
const LIMIT: Duration = Duration::from_secs(30);

#[derive(Clone)]
struct Gateway {
    client: Retry<Client<HttpConnector, Body>>,
    upstream: Authority,
}

fn router(upstream: Authority) -> Router {
    let layer = RetryLayer::proxy()
        .deadline(LIMIT)
        .deadline_header(TIME_LEFT)
        .build();
    let client = layer.layer(Client::builder(TokioExecutor::new()).build_http());
    Router::new()
        .fallback(forward)
        .with_state(Gateway { client, upstream })
}

async fn forward(State(gateway): State<Gateway>, inbound: Request) -> Response {
    let Ok(request) = outbound(inbound, gateway.upstream) else {
        return StatusCode::BAD_REQUEST.into_response();
    };
    match gateway.client.oneshot(request).await {
        Ok(mut response) => {
            remove_hop_by_hop(response.headers_mut());
            response.map(Body::new)
        }
        Err(error) => {
            // The message names the upstream, so it goes to the log and not to the caller.
            println!("   gateway log: {error}");
            if error.kind().is_timeout() {
                StatusCode::GATEWAY_TIMEOUT.into_response()
            } else {
                StatusCode::BAD_GATEWAY.into_response()
            }
        }
    }
}

fn outbound(inbound: Request, upstream: Authority) -> http::Result<Request> {
    let (mut head, body) = inbound.into_parts();
    let target = head.uri.path_and_query().map_or("/", |path| path.as_str());
    let uri = Uri::builder()
        .scheme("http")
        .authority(upstream)
        .path_and_query(target);
    let mut request = Request::builder().method(head.method).uri(uri.build()?);
    if let Some(deadline) = Deadline::from_header(&head.headers, TIME_LEFT) {
        request = request.extension(deadline);
    }
    remove_hop_by_hop(&mut head.headers);
    head.headers.remove(header::HOST);
    let mut request = request.body(body)?;
    *request.headers_mut() = head.headers;
    Ok(request)
}

/// Removes the headers that speak of one connection, and not of the message.
fn remove_hop_by_hop(headers: &mut HeaderMap) {
    let connection = Vec::from_iter(headers.get_all(header::CONNECTION).iter().cloned());
    let lines = connection.iter().filter_map(|line| line.to_str().ok());
    let named = lines.flat_map(|line| line.split(',')).map(str::trim);
    let always = [
        "connection",
        "keep-alive",
        "proxy-authorization",
        "proxy-connection",
        "te",
        "transfer-encoding",
        "upgrade",
    ];
    for name in named.chain(always) {
        headers.remove(name);
    }
}

/// Starts a gateway on a free port, and gives its URL.
pub(crate) async fn serve(upstream: &FakeUpstream) -> Result<String, BoxError> {
    let router = router(upstream.addr().to_string().parse()?);
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}", listener.local_addr()?);
    tokio::spawn(axum::serve(listener, router).into_future());
    Ok(url)
}

#[tokio::main]
pub(crate) async fn main() -> Result<(), BoxError> {
    println!("The upstream fails once. The caller never notices.");
    show(&[Step::status(502), Step::ok()], 5_000, 200).await?;

    println!("The upstream asks for a wait. That is passed on to the caller.");
    show(&[Step::status(503).header("retry-after", "2")], 5_000, 503).await?;

    println!("The upstream is down.");
    show(&[Step::refuse_connections(Duration::MAX)], 5_000, 502).await?;

    println!("The upstream stalls, and the caller has only 300 ms.");
    show(&[Step::stall()], 300, 504).await?;

    println!("The caller claims to have an hour. It gets the gateway's 30 s.");
    show(&[Step::ok()], 3_600_000, 200).await
}

async fn show(steps: &[Step], time_left: u64, expected: u16) -> Result<(), BoxError> {
    let upstream = FakeUpstream::start(steps.to_vec());
    let request = Request::get(serve(&upstream).await?).header(TIME_LEFT, time_left);
    let caller = Client::builder(TokioExecutor::new()).build_http();
    let status = caller.request(request.body(Body::empty())?).await?.status();

    for arrival in upstream.ledger().arrivals() {
        let left: u64 = arrival
            .header(TIME_LEFT.as_str())
            .unwrap_or_default()
            .parse()?;
        println!("   upstream: attempt {} has {left} ms", arrival.number);
        assert!(left <= time_left && Duration::from_millis(left) <= LIMIT);
    }
    println!("   caller: {status}\n");
    assert_eq!(status, expected);
    Ok(())
}
