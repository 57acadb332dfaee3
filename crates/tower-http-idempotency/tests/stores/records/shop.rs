//! The app and the requests that `fixtures/shop-*` were written for. It uses only what release 0.1
//! has, since that release wrote the version 1 files.

use axum::Router;
use axum::extract::{Path, Request};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use http::StatusCode;
use tower_http_idempotency::IdempotencyLayer;
use tower_http_idempotency::store::Store;

use crate::support::{App, as_user, request, with_header};

pub(crate) const RECEIPT: &[u8] = b"receipt for 4242424242424242 \x00\xff";
pub(crate) const JSON: &str = r#"{"card": "4242424242424242", "amount": 5.0, "note": "\u00e9"}"#;

/// The last part of each path. Each is sent with and without a nest.
pub(crate) const CASES: [&str; 5] = ["paid", "declined", "upload", "too-large", "panics"];
pub(crate) const PREFIXES: [&str; 2] = ["", "/nested"];

pub(crate) fn app(layer: IdempotencyLayer<impl Store>) -> App {
    let routes = Router::new().route("/{case}", post(answer));
    let routes = routes.layer(layer.max_response_bytes(100));
    App::from_router(routes.clone().nest("/nested", routes))
}

async fn answer(Path(case): Path<String>) -> Response {
    let headers = [("location", "/receipts/1")];
    match case.as_str() {
        "declined" => (StatusCode::PAYMENT_REQUIRED, headers, RECEIPT).into_response(),
        "too-large" => (StatusCode::CREATED, vec![0; 101]).into_response(),
        "panics" => panic!("a bug in the handler"),
        _ => (StatusCode::CREATED, headers, RECEIPT).into_response(),
    }
}

/// `writer` names the layer that made the record, and keeps its keys apart from the others'.
pub(crate) fn order(writer: &str, prefix: &str, case: &str, json: &str) -> Request {
    let (content_type, body) = match case {
        "upload" => (
            "multipart/form-data; boundary=b",
            format!("--b\r\n\r\n{json}\r\n--b--\r\n"),
        ),
        _ => ("application/json", json.into()),
    };
    let (uri, key) = (
        format!("{prefix}/{case}?currency=eur"),
        format!("{writer}{prefix}/{case}"),
    );
    let request = with_header(
        "content-type",
        content_type,
        request("POST", &uri, &key, body),
    );
    as_user("acct-1", with_header("x-request-id", "req-1", request))
}
