//! The server half of `Idempotency-Key`: a tower layer that runs a handler once for each key, and
//! answers repeats with the stored response.
//!
//! ```
//! use axum::{Router, body::Body, http::Request, routing::post};
//! use tower::ServiceExt;
//! use tower_http_idempotency::{IdempotencyLayer, MemoryStore};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let app = Router::new()
//!     .route("/payments", post(async || "paid"))
//!     .layer(IdempotencyLayer::single_tenant(MemoryStore::default()));
//!
//! let pay = || Request::post("/payments").header("idempotency-key", "order-1").body(Body::empty());
//! let first = app.clone().oneshot(pay()?).await?;
//! let repeat = app.oneshot(pay()?).await?;
//!
//! assert!(!first.headers().contains_key("idempotent-replayed"));
//! assert_eq!(repeat.headers()["idempotent-replayed"], "true");
//! # Ok(())
//! # }
//! ```
//!
//! # The contract
//!
//! | Situation | Answer |
//! |---|---|
//! | First use of a key in its scope | The handler runs, even if the client disconnects, and its response is stored. |
//! | Same key, method, path, query and body | The stored response, with `Idempotent-Replayed: true` and without `Set-Cookie` |
//! | Same key, another request | 422 |
//! | Same key, first still running | 409 with `Retry-After` |
//! | Key malformed, or missing where [required](IdempotencyLayer::require_key) | 400 |
//! | No key, or an idempotent method | Passed through |
//! | The handler answers 4xx or 5xx | Stored too, with `x-should-retry: false`, unless marked [`NoEffect`] |
//! | The handler panics, or its process dies | 500 "outcome unknown", and no second run unless you [opt in](IdempotencyLayer::rerun_unknown) |
//! | Store down or full before the handler | 503 with `Retry-After`; the handler does not run |
//! | Store down after the handler | The real response; storing it is retried |
//! | Request body past 1 MiB | 413 |
//! | Response body past 1 MiB, or no room for it | Sent whole; a repeat gets a 500 that says it ran |
//!
//! The layer's own answers are `application/problem+json`. Keys last 24 hours.
//!
//! # Stores
//!
//! | Store | Feature | Use |
//! |---|---|---|
//! | [`MemoryStore`] | | One process; forgets on restart |
//! | `RedisStore` | `redis` | Redis or Valkey, single or clustered; at most once |
//! | `PostgresStore` | `postgres` | At most once |
//! | `TransactionalStore` | `postgres` | Exactly once, for what the handler writes in the key's transaction |
//!
//! For another database, see [`store`].
//!
//! # Layer order
//!
//! Authentication, rate limits and compression go outside this layer: whatever is answered inside
//! it is stored and replayed. A concurrency limit goes inside, since a handler outlives a request
//! whose client has left.

// A keyed request flows one way: `service` admits it and reads its `body`, `run` drives the
// `store` and the handler, and every choice on the way is a pure function in `rules`.
mod body;
mod digest;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzzing;
mod key;
mod layer;
mod outcome;
mod problem;
mod rules;
mod run;
mod service;
mod settings;
pub mod store;
mod time;

pub use body::Body;
pub use layer::IdempotencyLayer;
pub use rules::NoEffect;
pub use service::{Idempotency, ResponseFuture};
pub use store::memory::MemoryStore;
#[cfg(feature = "postgres")]
pub use store::postgres::{
    PostgresStore,
    transactional::{Transaction, TransactionalStore},
};
#[cfg(feature = "redis")]
pub use store::redis::RedisStore;

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;
