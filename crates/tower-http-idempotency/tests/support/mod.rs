//! A handler that counts its runs, and plain views of what the layer answers.
#![allow(dead_code, reason = "each test binary uses a part")]

use std::convert::Infallible;
use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use axum::Router;
use axum::body::Body;
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use http::HeaderMap;
use http_body_util::BodyExt;
use tower::{ServiceExt, service_fn};
use tower_http_idempotency::IdempotencyLayer;
use tower_http_idempotency::store::Store;

#[derive(Clone)]
pub(crate) struct App {
    pub(crate) router: Router,
    runs: Arc<AtomicUsize>,
}

impl App {
    /// `handler` gets the number of its run, from 1.
    pub(crate) fn new<F>(
        layer: IdempotencyLayer<impl Store>,
        handler: impl Fn(usize, Request) -> F + Clone + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output: IntoResponse> + Send + 'static,
    {
        let runs = Arc::new(AtomicUsize::new(0));
        let counter = Arc::clone(&runs);
        let service = service_fn(move |request| {
            let response = handler(counter.fetch_add(1, Ordering::SeqCst) + 1, request);
            async { Ok::<_, Infallible>(response.await.into_response()) }
        });
        let router = Router::new().fallback_service(service).layer(layer);
        Self { router, runs }
    }

    /// Answers "run 1", "run 2" and so on.
    pub(crate) fn counting(layer: IdempotencyLayer<impl Store>) -> Self {
        Self::new(layer, async |run, _| format!("run {run}"))
    }

    /// For a test with routes of its own, which counts no runs.
    pub(crate) fn from_router(router: Router) -> Self {
        let runs = Arc::default();
        Self { router, runs }
    }

    pub(crate) fn runs(&self) -> usize {
        self.runs.load(Ordering::SeqCst)
    }

    pub(crate) fn start(&self, request: Request) -> tokio::task::JoinHandle<Reply> {
        let app = self.clone();
        tokio::spawn(async move { app.send(request).await })
    }

    pub(crate) async fn respond(&self, request: Request) -> Response {
        self.router.clone().oneshot(request).await.unwrap()
    }

    pub(crate) async fn send(&self, request: Request) -> Reply {
        let (head, body) = self.respond(request).await.into_parts();
        let body = body.collect().await.unwrap();
        Reply {
            status: head.status.as_u16(),
            headers: head.headers,
            trailers: body.trailers().cloned(),
            body: body.to_bytes(),
        }
    }

    pub(crate) async fn post(&self, key: &str) -> Reply {
        self.send(post(key)).await
    }

    pub(crate) async fn post_as(&self, user: &str, key: &str) -> Reply {
        self.send(as_user(user, post(key))).await
    }
}

pub(crate) fn post(key: &str) -> Request {
    request("POST", "/payments", key, "pay")
}

pub(crate) fn request(method: &str, uri: &str, key: &str, body: impl Into<Body>) -> Request {
    let builder = Request::builder().method(method).uri(uri);
    let builder = builder.header("idempotency-key", key.as_bytes());
    builder.body(body.into()).unwrap()
}

pub(crate) fn with_header(name: &'static str, value: &str, mut request: Request) -> Request {
    request.headers_mut().insert(name, value.parse().unwrap());
    request
}

/// All that this process has logged since the first call.
pub(crate) fn log() -> String {
    struct Writer;
    impl io::Write for Writer {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            LOG.lock().unwrap().write(bytes)
        }
        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }
    static LOG: Mutex<Vec<u8>> = Mutex::new(Vec::new());
    let subscriber = tracing_subscriber::fmt().with_max_level(tracing::Level::DEBUG);
    // Global, since a thread's own subscriber can miss call sites that other tests reach first.
    let _ = tracing::subscriber::set_global_default(subscriber.with_writer(|| Writer).finish());
    String::from_utf8_lossy(&LOG.lock().unwrap()).into_owned()
}

#[derive(Clone)]
struct User(String);

pub(crate) fn as_user(user: &str, mut request: Request) -> Request {
    request.extensions_mut().insert(User(user.into()));
    request
}

pub(crate) fn by_user<St: Store>(store: St) -> IdempotencyLayer<St> {
    IdempotencyLayer::scoped(store, |head| Some(head.extensions.get::<User>()?.0.clone()))
}

#[derive(Debug)]
pub(crate) struct Reply {
    pub(crate) status: u16,
    pub(crate) headers: HeaderMap,
    pub(crate) body: Bytes,
    pub(crate) trailers: Option<HeaderMap>,
}

impl Reply {
    pub(crate) fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }

    pub(crate) fn replayed(&self) -> bool {
        self.header("idempotent-replayed") == Some("true")
    }

    #[track_caller]
    pub(crate) fn assert_fresh(&self, body: &str) {
        assert_eq!(
            (&self.body, self.replayed()),
            (&body.to_owned().into(), false)
        );
    }

    #[track_caller]
    pub(crate) fn assert_replay(&self, body: &str) {
        assert_eq!(
            (&self.body, self.replayed()),
            (&body.to_owned().into(), true)
        );
    }

    /// Also checks the headers by which a client decides whether to repeat.
    #[track_caller]
    pub(crate) fn assert_problem(&self, status: u16, name: &str) {
        let json: serde_json::Value = serde_json::from_slice(&self.body).expect("a problem");
        assert_eq!(json["type"], format!("urn:tower-http-idempotency:{name}"));
        assert_eq!((self.status, &json["status"]), (status, &status.into()));
        assert_eq!(self.header("idempotency-problem"), Some(name));
        assert!(json["title"].is_string() && json["detail"].is_string());
        assert_eq!(
            self.header("content-type"),
            Some("application/problem+json")
        );

        let wait = self.header("retry-after");
        if name == "store-full" {
            assert!(wait.is_some());
        } else {
            assert_eq!(wait, matches!(status, 409 | 503).then_some("1"));
        }
        let retry = matches!(name, "commit-unconfirmed" | "transaction-timeout").to_string();
        let retry = (status == 500).then_some(retry.as_str());
        assert_eq!(self.header("x-should-retry"), retry);
    }
}
