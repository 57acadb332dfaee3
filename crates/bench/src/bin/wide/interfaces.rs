//! The ways into the layer: each library's body type in memory, and its real client.

use std::convert::Infallible;

use axum::Router;
use bytes::Bytes;
use futures_util::TryFutureExt;
use http::{Request, Response};
use http_body_util::{BodyExt, Full, combinators::BoxBody};
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::TokioExecutor,
};
use reqwest::{RequestBuilder, redirect};
use tonic::transport::Endpoint;
use tower::{BoxError, Layer, service_fn};
use tower_http_retry::ReqwestService;

use crate::{
    callers::{Pair, Route, layer},
    cases::{Case, Payload},
    messages::{Chunks, Upstream, filler},
    rig::server,
};

pub(crate) const INTERFACES: [&str; 4] = ["hyper", "axum", "reqwest", "tonic"];

/// The interface's body type, with a function in place of the network.
pub(crate) fn in_memory(interface: &str, case: Case) -> Result<Pair, BoxError> {
    let route = Route {
        case,
        grpc: interface == "tonic",
        server: None,
    };
    let is_whole = |payload| matches!(payload, Payload::Whole(_));
    match interface {
        "hyper" if case.upload.is_none_or(is_whole) && is_whole(case.download) => {
            route.in_memory(|payload| Full::new(filler(payload.len())))
        }
        "hyper" => route.in_memory(hyper_body),
        "axum" => route.in_memory(axum_body),
        "reqwest" => route.in_memory(reqwest_body),
        "tonic" => route.in_memory(tonic_body),
        _ => Err(format!("the interface must be one of {INTERFACES:?}").into()),
    }
}

/// The interface's client, to a server on loopback. axum has no client, so it is a `Router`.
pub(crate) async fn real(interface: &str, case: Case) -> Result<Pair, BoxError> {
    let grpc = interface == "tonic";
    let upstream = Upstream::new(case, grpc);
    let served = upstream.clone();
    let server = server::start(move |request| served.clone().answer(request, hyper_body)).await?;
    let route = Route {
        case,
        grpc,
        server: Some(server.to_string()),
    };
    match interface {
        "hyper" => {
            let mut connector = HttpConnector::new();
            connector.set_nodelay(true);
            let client = Client::builder(TokioExecutor::new()).build(connector);
            route.pair(client.clone(), layer(case).layer(client), hyper_body)
        }
        "axum" => {
            let router = Router::new().fallback(move |request: axum::extract::Request| {
                upstream
                    .answer(request, axum_body)
                    .map_err(|error| error.to_string())
            });
            route.pair(router.clone(), layer(case).layer(router), axum_body)
        }
        "reqwest" => {
            let builder = reqwest::Client::builder().no_proxy();
            let transport = ReqwestService::new(builder, redirect::Policy::default())?;
            let client = transport.client().clone();
            let retry = layer(case).layer(transport);
            let builder = move |request: Request<reqwest::Body>| {
                let request = request.try_into().expect("the URL is absolute");
                RequestBuilder::from_parts(client.clone(), request)
            };
            let plain = builder.clone();
            route.pair(
                service_fn(move |request| plain(request).send().map_ok(Response::from)),
                service_fn(move |request| retry.send(builder(request)).map_ok(Response::from)),
                reqwest_body,
            )
        }
        _ => {
            let channel = Endpoint::from_shared(format!("http://{server}"))?
                .connect()
                .await?;
            route.pair(channel.clone(), layer(case).layer(channel), tonic_body)
        }
    }
}

fn hyper_body(payload: Payload) -> BoxBody<Bytes, BoxError> {
    let never = |never: Infallible| match never {};
    match payload {
        Payload::Whole(size) => Full::new(filler(size)).map_err(never).boxed(),
        Payload::Stream { chunks, size } => Chunks::new(chunks, size).map_err(never).boxed(),
    }
}

fn axum_body(payload: Payload) -> axum::body::Body {
    match payload {
        Payload::Whole(size) => filler(size).into(),
        Payload::Stream { chunks, size } => axum::body::Body::new(Chunks::new(chunks, size)),
    }
}

fn reqwest_body(payload: Payload) -> reqwest::Body {
    match payload {
        Payload::Whole(size) => filler(size).into(),
        Payload::Stream { chunks, size } => reqwest::Body::wrap(Chunks::new(chunks, size)),
    }
}

fn tonic_body(payload: Payload) -> tonic::body::Body {
    tonic::body::Body::new(hyper_body(payload))
}
