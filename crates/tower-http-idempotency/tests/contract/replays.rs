//! What is stored, and who gets it back.

use std::time::Duration;

use axum::Extension;
use axum::response::{AppendHeaders, IntoResponse};
use http::{HeaderValue, StatusCode};
use tower_http_idempotency::{IdempotencyLayer, MemoryStore, NoEffect};

use crate::support::{App, by_user, post, request};
use crate::{layer, slow_at_first, wait};

#[tokio::test]
async fn a_repeat_gets_the_stored_response_without_cookies() {
    let app = App::new(layer(), async |run, _| {
        let headers = [
            ("link", "</a>"),
            ("link", "</b>"),
            ("set-cookie", "a=1"),
            ("set-cookie", "b=2"),
            ("connection", "close"),
            ("keep-alive", "timeout=5"),
        ];
        let mut secret = HeaderValue::from_static("s3cr3t");
        secret.set_sensitive(true);
        let secret = [("x-secret", secret)];
        (
            StatusCode::CREATED,
            AppendHeaders(headers),
            secret,
            format!("run {run}"),
        )
    });

    let first = app.post("k").await;
    first.assert_fresh("run 1");
    assert_eq!(first.header("set-cookie"), Some("a=1"));

    let repeat = app.post("k").await;
    repeat.assert_replay("run 1");
    assert_eq!(repeat.status, 201);
    assert!(repeat.headers.get_all("link").iter().eq(["</a>", "</b>"]));
    assert!(repeat.headers["x-secret"].is_sensitive() && !repeat.headers["link"].is_sensitive());
    for name in ["set-cookie", "connection", "keep-alive", "x-should-retry"] {
        assert_eq!(repeat.header(name), None);
    }
    app.post("other").await.assert_fresh("run 2");
}

#[tokio::test]
async fn the_same_key_with_another_request_is_refused() {
    let app = App::counting(layer());
    app.send(request("POST", "/a?b", "k", "c")).await;

    for (method, uri, body) in [
        ("PATCH", "/a?b", "c"),
        ("POST", "/x?b", "c"),
        ("POST", "/a?x", "c"),
        ("POST", "/a?b", "x"),
        ("POST", "/ab", "c"),
        ("POST", "/a?bc", ""),
    ] {
        let reply = app.send(request(method, uri, "k", body)).await;
        reply.assert_problem(422, "key-reused");
    }
    // HTTP/2 puts the authority in the URI, and a retry may change protocol.
    let absolute = request("POST", "https://example.com/a?b", "k", "c");
    app.send(absolute).await.assert_replay("run 1");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn racing_duplicates_run_once() {
    let app = App::counting(layer());
    let keys = (0..100).flat_map(|key| [key; 10]);
    let racers: Vec<_> = keys.map(|key| app.start(post(&key.to_string()))).collect();
    for racer in racers {
        assert!(matches!(racer.await.unwrap().status, 200 | 409));
    }
    assert_eq!(app.runs(), 100);
}

#[tokio::test]
async fn users_with_the_same_key_never_meet() {
    let store = MemoryStore::default();
    let app = App::counting(by_user(store.clone()));
    let pairs = [
        ("a", "order-1"),
        ("b", "order-1"),
        ("a:b", "c"),
        ("a", "b:c"),
        ("ab", "c"),
        ("a", "bc"),
        ("", "c"),
    ];
    for (run, (user, key)) in (1..).zip(pairs) {
        app.post_as(user, key)
            .await
            .assert_fresh(&format!("run {run}"));
    }
    for (run, (user, key)) in (1..).zip(pairs) {
        app.post_as(user, key)
            .await
            .assert_replay(&format!("run {run}"));
    }
    app.post("c").await.assert_problem(403, "caller-unknown");

    let single = App::counting(IdempotencyLayer::single_tenant(store));
    single.post("c").await.assert_fresh("run 1");
}

#[tokio::test]
async fn failures_are_stored_and_final() {
    for status in [400, 429, 500, 503] {
        let app = App::new(layer(), move |_, _| async move {
            let headers = [("x-should-retry", "true"), ("retry-after", "2")];
            (StatusCode::from_u16(status).unwrap(), headers)
        });
        for replayed in [false, true] {
            let reply = app.post("k").await;
            assert_eq!((reply.status, reply.replayed()), (status, replayed));
            assert_eq!(reply.header("x-should-retry"), Some("false"));
        }
        assert_eq!(app.runs(), 1);
    }
}

#[tokio::test]
async fn no_effect_frees_the_key() {
    let app = App::new(layer(), async |run, _| match run {
        1 => {
            let status = StatusCode::SERVICE_UNAVAILABLE;
            (status, Extension(NoEffect), [("retry-after", "2")]).into_response()
        }
        _ => (StatusCode::CREATED, format!("run {run}")).into_response(),
    });

    let refusal = app.post("k-52").await;
    assert_eq!(
        (refusal.status, refusal.header("retry-after")),
        (503, Some("2"))
    );
    assert_eq!(refusal.header("x-should-retry"), None);
    app.post("k-52").await.assert_fresh("run 2");
    app.post("k-52").await.assert_replay("run 2");
}

#[tokio::test(start_paused = true)]
async fn a_disconnect_does_not_cut_the_handler_short() {
    let app = slow_at_first(layer(), 5.0);
    let client = app.start(post("k-63"));
    wait(1.0).await;
    client.abort();
    wait(10.0).await;
    app.post("k-63").await.assert_replay("run 1");
}

#[tokio::test(start_paused = true)]
async fn keys_last_for_the_retention_time() {
    let minute = layer().retention(Duration::from_secs(60));
    for (layer, seconds) in [(layer(), 86_400.0), (minute, 60.0)] {
        let app = App::counting(layer);
        app.post("k").await;
        // So many that `k` must count as expired before the store has cleaned it up.
        for other in 0..98 {
            app.post(&other.to_string()).await;
        }
        wait(seconds - 1.0).await;
        app.post("k").await.assert_replay("run 1");
        wait(1.0).await;
        app.post("k").await.assert_fresh("run 100");
    }
}

#[tokio::test]
async fn a_problem_that_a_handler_forwards_loses_its_header() {
    let app = App::new(layer(), async |_, _| {
        let forwarded = [("idempotency-problem", "store-unavailable")];
        (StatusCode::SERVICE_UNAVAILABLE, forwarded)
    });
    for request in [post("k"), post("k"), request("GET", "/", "k", "")] {
        assert_eq!(app.send(request).await.header("idempotency-problem"), None);
    }
}
