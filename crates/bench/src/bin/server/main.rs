//! What the server layer costs. Name sections to run only those:
//!
//! ```text
//! cargo run --release -p bench --features peers,stores --bin server [allocations throughput growth shapes trips]
//! ```

use std::alloc::System;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use axum::Router;
use axum::routing::post;
use http::{Request, StatusCode};
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};
use tower_http_idempotency::{IdempotencyLayer, MemoryStore};

mod allocations;
mod growth;
#[cfg(feature = "peers")]
mod peer;
#[cfg(feature = "stores")]
#[path = "../../../../tower-http-idempotency/tests/support/servers.rs"]
mod servers;
mod shapes;
#[cfg(feature = "stores")]
mod stores;
mod throughput;

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const PAYMENT: &str = r#"{"account":"acct_1042","amount":1999,"currency":"eur"}"#;

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let named: Vec<_> = std::env::args().skip(1).collect();
    let wanted = |section: &str| named.is_empty() || named.iter().any(|name| name == section);
    if wanted("allocations") {
        allocations::run().await;
    }
    if wanted("throughput") {
        throughput::run().await;
    }
    if wanted("growth") {
        growth::run().await;
    }
    if wanted("shapes") {
        shapes::run().await;
    }
    #[cfg(feature = "stores")]
    if wanted("trips") {
        stores::round_trips().await;
    }
}

/// A handler that does next to nothing, which is the worst case for a layer's share of the cost.
fn payments() -> Router {
    let json = [("content-type", "application/json")];
    let pay = move |_: bytes::Bytes| async move { (StatusCode::CREATED, json, r#"{"id":1}"#) };
    Router::new().route("/payments", post(pay))
}

fn in_memory() -> IdempotencyLayer<MemoryStore> {
    IdempotencyLayer::single_tenant(MemoryStore::default())
}

fn new_key() -> String {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    uuid::Uuid::from_u64_pair(0, NEXT.fetch_add(1, Ordering::Relaxed)).to_string()
}

fn keyed<B>(uri: &str, key: &str, body: B) -> Request<B> {
    let request = Request::post(uri).header("idempotency-key", key);
    request.body(body).expect("a valid request")
}

/// The CPU time of the calling thread, which other load on the machine disturbs less than the
/// wall clock. Linux only; zero elsewhere.
fn cpu_time() -> Duration {
    // The kernel brings the figure up to date when the thread yields.
    std::thread::yield_now();
    let stat = std::fs::read_to_string("/proc/thread-self/schedstat").unwrap_or_default();
    let nanos = stat.split(' ').next().and_then(|nanos| nanos.parse().ok());
    Duration::from_nanos(nanos.unwrap_or(0))
}

fn micros_each(total: Duration, count: usize) -> f64 {
    total.as_secs_f64() * 1e6 / count as f64
}

fn median(samples: impl IntoIterator<Item = f64>) -> f64 {
    let mut samples: Vec<_> = samples.into_iter().collect();
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

fn table(title: &str, columns: &[&str]) {
    println!("\n## {title}\n\n| {} |", columns.join(" | "));
    println!("{}|", "|---".repeat(columns.len()));
}
