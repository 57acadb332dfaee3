//! Whatever the chunks and wherever attempts fail: the exact bytes, or an error.

use std::{convert::Infallible, fmt::Debug};

use bytes::Bytes;
use fake_upstream::{FakeUpstream, Step};
use futures_util::{StreamExt, stream};
use rand::{RngExt, SeedableRng, rngs::StdRng};
use tower::{BoxError, Layer};
use tower_http_retry::BodyFactory;

use crate::support::*;

const SEEDS: u64 = 60;

/// Cuts `bytes` at random, into empty chunks too, and lets other tasks run between some of them.
fn chopped<E: Send + 'static>(mut bytes: Bytes, rng: &mut StdRng) -> Boxed<E> {
    let most = bytes.len() / rng.random_range(1..20) + 1;
    let mut chunks = Vec::new();
    while !bytes.is_empty() {
        let len = rng.random_range(0..=most).min(bytes.len());
        chunks.push((bytes.split_to(len), rng.random_range(0..3)));
    }
    streamed(stream::iter(chunks).then(async |(chunk, yields)| {
        for _ in 0..yields {
            tokio::task::yield_now().await;
        }
        data(chunk)
    }))
}

fn upload_fault(len: usize, rng: &mut StdRng) -> Step {
    match rng.random_range(0..7) {
        0 => Step::reset_after(rng.random_range(0..=len)),
        1 => Step::reset_after(rng.random_range(0..=len)).only_stream(),
        2 => Step::refuse_stream(),
        3 => Step::ok().lose_response(),
        4 => Step::status(503),
        _ => Step::status(503).early(),
    }
}

async fn check_upload<E: Into<BoxError> + Debug + Send + 'static>(seed: u64, wire: Wire) {
    let rng = &mut StdRng::seed_from_u64(seed);
    let is_large = rng.random_ratio(1, 10);
    let bytes = pattern(rng.random_range(if is_large { MIB..2 * MIB } else { 0..40_000 }));
    let faults = rng.random_range(0..4);
    let mut steps = Vec::from_iter((0..faults).map(|_| upload_fault(bytes.len(), rng)));
    steps.push(Step::ok());
    let upstream = FakeUpstream::start(steps);

    let mut request = put(upstream.url("/"), chopped::<E>(bytes.clone(), rng));
    let has_factory = rng.random_ratio(1, 3);
    if has_factory {
        let bytes = bytes.clone();
        let open = move || chopped::<E>(bytes.clone(), &mut StdRng::seed_from_u64(!seed));
        request.extensions_mut().insert(BodyFactory::new(open));
    }
    // A retry may meet a connection that is already dying, and so cost an attempt more.
    let layer = quick().max_attempts(20).retry_budget(false).build();
    let result = layer.layer(wire.bare()).oneshot(request).await;

    let case = format!("seed {seed} on {wire:?}: {result:?}");
    let ledger = upstream.ledger();
    for arrival in ledger.arrivals() {
        assert!(bytes.starts_with(&arrival.body), "{case}");
        assert!(!arrival.complete || arrival.body == bytes, "{case}");
    }
    let succeeded = result.is_ok_and(|response| response.status() == 200);
    assert!(succeeded || (is_large && !has_factory), "{case}");
    assert!(!succeeded || !ledger.effects().is_empty(), "{case}");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn the_server_gets_the_exact_bytes_or_an_error() {
    for seed in 0..SEEDS {
        for wire in WIRES {
            match seed % 3 {
                0 => check_upload::<Infallible>(seed, wire).await,
                _ => check_upload::<BoxError>(seed, wire).await,
            }
        }
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn the_caller_gets_one_version_whole_or_an_error() {
    for (seed, wire) in (0..SEEDS).zip(WIRES.into_iter().cycle()) {
        let rng = &mut StdRng::seed_from_u64(seed);
        let len = rng.random_range(1..40_000);
        let version = |tag, bytes| Step::ok().header("etag", tag).body(bytes).serve_ranges();
        let (old, new) = (pattern(len), pattern(len + 1).slice(1..));
        let mut steps = Vec::from_iter(
            (0..rng.random_range(1..6))
                .map(|_| version("\"old\"", old.clone()).cut_after(rng.random_range(0..len))),
        );
        let changes = rng.random_ratio(1, 3);
        steps.push(match changes {
            true => version("\"new\"", new.clone()),
            false => version("\"old\"", old.clone()),
        });
        let upstream = FakeUpstream::start(steps);

        let mut layer = quick().max_attempts(20).retry_budget(false);
        if rng.random() {
            layer = layer.buffer_response(rng.random_range(0..2 * len));
        }
        let client = layer.build().layer(wire.bare());
        let response = client.oneshot(get(upstream.url("/"))).await.unwrap();
        let owed = if response.headers()["etag"] == "\"old\"" {
            old
        } else {
            new
        };
        let (bytes, error) = drain(response.into_body()).await;
        assert!(owed.starts_with(&bytes), "seed {seed}");
        assert!(bytes == owed || (changes && error.is_some()), "seed {seed}");
    }
}
