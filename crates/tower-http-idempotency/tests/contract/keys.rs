//! Which requests have a key, and which keys are the same.

use axum::extract::Request;
use http::{HeaderName, HeaderValue};

use crate::layer;
use crate::support::{App, post, request};

fn unkeyed(method: &str) -> Request {
    let mut request = request(method, "/", "", "");
    request.headers_mut().clear();
    request
}

#[tokio::test]
async fn spellings_of_one_key_are_one_key() {
    let app = App::counting(layer());
    app.post(r"a b\c").await;
    for spelling in [r#""a b\\c""#, " \ta b\\c ", r#" "a b\\c";v=1 "#] {
        app.post(spelling).await.assert_replay("run 1");
    }
    app.post(r"A b\c").await.assert_fresh("run 2");
    app.post(r#""a,\"b""#).await.assert_fresh("run 3");
}

#[tokio::test]
async fn malformed_keys_are_refused() {
    let app = App::counting(layer());
    for key in [
        "",
        "  ",
        r#""""#,
        r#""a"#,
        r#"a""#,
        r#""a"b"#,
        r#""a\n""#,
        "a, b",
        r#""a", "b""#,
        "a\tb",
        "é",
        r#""é""#,
    ] {
        app.post(key).await.assert_problem(400, "key-malformed");
    }
    let mut twice = post("k");
    (twice.headers_mut()).append("idempotency-key", HeaderValue::from_static("k"));
    app.send(twice).await.assert_problem(400, "key-repeated");
    assert_eq!(app.runs(), 0);
}

#[tokio::test]
async fn a_key_has_up_to_255_characters() {
    let app = App::counting(layer());
    app.post(&r"\".repeat(255)).await.assert_fresh("run 1");
    let quoted = |length| format!(r#""{}""#, r"\\".repeat(length));
    app.post(&quoted(255)).await.assert_replay("run 1");
    for key in ["k".repeat(256), quoted(256), "k".repeat(100_000)] {
        app.post(&key).await.assert_problem(400, "key-too-long");
    }
}

#[tokio::test]
async fn requests_without_a_key_pass_unless_one_is_required() {
    let app = App::counting(layer());
    app.send(unkeyed("POST")).await.assert_fresh("run 1");
    app.send(unkeyed("POST")).await.assert_fresh("run 2");

    let app = App::counting(layer().require_key(true));
    for method in ["POST", "PATCH", "LOCK"] {
        let reply = app.send(unkeyed(method)).await;
        reply.assert_problem(400, "key-missing");
    }
    app.send(unkeyed("GET")).await.assert_fresh("run 1");
}

#[tokio::test]
async fn idempotent_methods_pass_whatever_their_key() {
    let app = App::counting(layer());
    for method in ["GET", "HEAD", "OPTIONS", "TRACE", "PUT", "DELETE", "QUERY"] {
        for key in ["k", "k", "\""] {
            app.send(request(method, "/", key, "")).await;
        }
    }
    assert_eq!(app.runs(), 21);
}

#[tokio::test]
async fn the_header_can_be_renamed() {
    let app = App::counting(layer().header_name(HeaderName::from_static("x-key")));
    for other in ["a", "b"] {
        let mut request = post(other);
        (request.headers_mut()).insert("x-key", HeaderValue::from_static("k"));
        assert_eq!(app.send(request).await.body, "run 1");
    }
}

#[tokio::test]
async fn the_covered_methods_can_be_set() {
    let app = App::counting(layer().methods([http::Method::DELETE]));
    for (method, answer) in [
        ("DELETE", "run 1"),
        ("DELETE", "run 1"),
        ("POST", "run 2"),
        ("POST", "run 3"),
    ] {
        assert_eq!(app.send(request(method, "/", "k", "")).await.body, answer);
    }
}
