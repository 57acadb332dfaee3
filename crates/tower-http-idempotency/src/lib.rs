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
//! The [`guide`] has the contract, the [stores](guide::stores), the tools for
//! [operators](guide::operations), the [limits](guide::limits) and the
//! [record format](guide::records).
//!
//! | Feature | Adds | Oldest Rust |
//! |---|---|---|
//! | none | [`MemoryStore`] | 1.85 |
//! | `metrics` | Counters, through the `metrics` crate | 1.85 |
//! | `redis` | `RedisStore` | 1.88 |
//! | `postgres` | `PostgresStore`, `TransactionalStore` | 1.94 |

// A keyed request flows one way. `service` admits it and reads its `body`. `run` calls the handler,
// and `claimant` calls the `store`. Every choice on the way is a pure function in `rules`.
// `compare` and `record` make the bytes that are stored.
mod body;
mod buffer;
mod claimant;
mod compare;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzzing;
mod key;
mod layer;
mod operator;
mod problem;
mod record;
mod rules;
mod run;
mod service;
mod settings;
mod shared;
pub mod store;
mod telemetry;
mod time;
mod tombstone;

pub use body::Body;
pub use layer::IdempotencyLayer;
pub use operator::{KeyInfo, KeyState};
pub use problem::ProblemDetails;
pub use rules::{Commit, NoEffect};
pub use service::{Idempotency, ResponseFuture};
pub use store::RecordId;
pub use store::boxed::BoxStore;
pub use store::memory::MemoryStore;
#[cfg(feature = "postgres")]
pub use store::postgres::{
    PostgresStore,
    transaction::Transaction,
    transactional::{IsolationLevel, TransactionalStore},
};
#[cfg(feature = "redis")]
pub use store::redis::{RedisStore, connection::RedisConnection};

// The first definition of a link wins, so these replace the file names that the page has.
/// [stores]: crate::guide::stores
/// [operators]: crate::guide::operations
/// [limits and defaults]: crate::guide::limits
/// [record format]: crate::guide::records
/// [measurements]: crate::guide::measurements
///
#[doc = include_str!("../docs/guide.md")]
pub mod guide {
    #[doc = include_str!("../docs/stores.md")]
    pub mod stores {}
    #[doc = include_str!("../docs/operations.md")]
    pub mod operations {}
    #[doc = include_str!("../docs/limits.md")]
    pub mod limits {}
    #[doc = include_str!("../docs/records.md")]
    pub mod records {}
    #[doc = include_str!("../docs/measurements.md")]
    pub mod measurements {}
}

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;
