//! The idempotency layer over a handler that counts its runs.

use std::{
    convert::Infallible,
    future::ready,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
};

use bytes::Bytes;
use http::{HeaderValue, Request, Response};
use http_body_util::{BodyExt, Full};
use tower::{Layer, ServiceExt, service_fn};
use tower_http_idempotency::{IdempotencyLayer, store::Store};

/// A server whose handler answers with the number of its run.
pub struct Server<St> {
    layer: IdempotencyLayer<St>,
    runs: Arc<AtomicU32>,
}

impl<St: Store> Server<St> {
    /// A server that has run nothing.
    pub fn new(layer: IdempotencyLayer<St>) -> Self {
        let runs = Arc::default();
        Self { layer, runs }
    }

    /// How often the handler has run.
    pub fn runs(&self) -> u32 {
        self.runs.load(Ordering::Relaxed)
    }

    /// Sends a keyed POST, and reads the whole response.
    pub async fn post(&self, key: &HeaderValue, body: &'static str) -> Response<Bytes> {
        let request = Request::post("/").header("idempotency-key", key);
        self.send(request.body(body.into()).unwrap()).await
    }

    /// Sends any request, and reads the whole response.
    pub async fn send(&self, request: Request<Full<Bytes>>) -> Response<Bytes> {
        let runs = self.runs.clone();
        let handler = service_fn(move |_| {
            let run = runs.fetch_add(1, Ordering::Relaxed);
            ready(Ok::<_, Infallible>(Response::new(Full::<Bytes>::from(
                run.to_string(),
            ))))
        });
        let Ok(response) = self.layer.layer(handler).oneshot(request).await;
        let (head, body) = response.into_parts();
        Response::from_parts(head, body.collect().await.unwrap().to_bytes())
    }
}

/// Whether the layer marked the response as a stored one.
pub fn is_replay(response: &Response<Bytes>) -> bool {
    response.headers().contains_key("idempotent-replayed")
}
