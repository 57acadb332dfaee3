//! A model upstream that fails at random, but never lies about what it has done.

use std::{
    collections::HashSet,
    io,
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use http::{HeaderValue, Request, Response};
use http_body_util::{BodyExt, Full};
use rand::{RngExt, rngs::StdRng, seq::IndexedRandom};
use tokio::time::{Instant, sleep};
use tower::{BoxError, Service};
use tower_http_retry::Verified;

use crate::case::{Body, Call, Case, time};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    Status(u16),
    Hinted(u16),
    ShouldRetry(u16, bool),
    OutOfQuota,
    Error(io::ErrorKind),
    Stall,
}

/// Each fault, and whether it can come after an effect.
const FAULTS: [(Fault, bool); 19] = [
    (Fault::Error(io::ErrorKind::ConnectionRefused), false),
    (Fault::Status(400), false),
    (Fault::Status(429), false),
    (Fault::Status(529), false),
    (Fault::Hinted(429), false),
    (Fault::Hinted(503), false),
    (Fault::OutOfQuota, false),
    (Fault::ShouldRetry(500, true), false),
    (Fault::ShouldRetry(429, false), true),
    (Fault::Status(408), true),
    (Fault::Status(500), true),
    (Fault::Status(503), true),
    (Fault::Status(507), true),
    (Fault::Hinted(502), true),
    (Fault::Hinted(504), true),
    (Fault::Error(io::ErrorKind::ConnectionReset), true),
    (Fault::Error(io::ErrorKind::TimedOut), true),
    (Fault::Error(io::ErrorKind::Other), true),
    (Fault::Stall, true),
];

/// What the upstream saw of one call.
#[derive(Clone, Debug, Default)]
pub(crate) struct Record {
    pub(crate) arrivals: Vec<Instant>,
    pub(crate) effects: usize,
    pub(crate) came_early: bool,
    pub(crate) got_wrong_body: bool,
    faults: Vec<Option<Fault>>,
    body: Vec<u8>,
    not_before: Option<Instant>,
}

struct State {
    rng: StdRng,
    records: Vec<Record>,
    /// The keys that have taken effect, if this upstream deduplicates.
    keys: Option<HashSet<HeaderValue>>,
    /// The faults of this case. A few at a time make for streaks.
    faults: Vec<(Fault, bool)>,
    fault_rate: f64,
}

#[derive(Clone)]
pub(crate) struct Upstream(Arc<Mutex<State>>);

impl Upstream {
    pub(crate) fn new(case: &Case, mut rng: StdRng) -> Self {
        let record = |call: &Call| Record {
            body: call.chunks.concat(),
            ..Record::default()
        };
        let kinds = rng.random_range(1..=6);
        Self(Arc::new(Mutex::new(State {
            records: case.calls.iter().map(record).collect(),
            keys: case.settings.deduplicates.then(HashSet::new),
            faults: FAULTS.sample(&mut rng, kinds).copied().collect(),
            fault_rate: *[0.1, 0.6, 0.8, 1.0].choose(&mut rng).unwrap(),
            rng,
        })))
    }

    pub(crate) fn record_of(&self, call: &Call) -> Record {
        self.0.lock().unwrap().records[call.id].clone()
    }

    /// An attempt that was dropped can no longer apply here, so "not found" is proof.
    pub(crate) fn verify(&self, head: &Request<()>) -> impl Future<Output = Verified> + use<> {
        let state = &mut *self.0.lock().unwrap();
        let verdict = match state.records[*head.extensions().get::<usize>().unwrap()].effects {
            _ if state.rng.random_bool(0.2) => Verified::Unknown,
            0 => Verified::NotApplied,
            _ => Verified::Applied(Response::default()),
        };
        let delay = time(&mut state.rng, 200.0);
        async move {
            sleep(delay).await;
            verdict
        }
    }

    fn apply(&self, id: usize, key: Option<&HeaderValue>, body: &[u8]) {
        let state = &mut *self.0.lock().unwrap();
        let is_new = state
            .keys
            .as_mut()
            .zip(key)
            .is_none_or(|(keys, key)| keys.insert(key.clone()));
        let record = &mut state.records[id];
        record.effects += usize::from(is_new);
        record.got_wrong_body |= record.body != body;
    }

    fn answer(
        &self,
        id: usize,
        fault: Fault,
        hint: Duration,
    ) -> Result<Response<Full<Bytes>>, BoxError> {
        let (response, mut body) = (Response::builder(), "");
        let response = match fault {
            Fault::Status(status) => response.status(status),
            Fault::Hinted(status) => {
                let not_before = &mut self.0.lock().unwrap().records[id].not_before;
                *not_before = (*not_before).max(Some(Instant::now() + hint));
                response
                    .status(status)
                    .header("retry-after", hint.as_secs_f64().to_string())
            }
            Fault::ShouldRetry(status, word) => response
                .status(status)
                .header("x-should-retry", word.to_string()),
            Fault::OutOfQuota => {
                body = r#"{"error":{"type":"insufficient_quota"}}"#;
                response.status(429)
            }
            Fault::Error(kind) => return Err(io::Error::from(kind).into()),
            Fault::Stall => return Err(io::Error::from(io::ErrorKind::TimedOut).into()),
        };
        Ok(response.body(body.into())?)
    }
}

impl Service<Request<Body>> for Upstream {
    type Response = Response<Full<Bytes>>;
    type Error = BoxError;
    type Future = Pin<Box<dyn Future<Output = Result<Self::Response, BoxError>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let (head, mut body) = request.into_parts();
        let id = *head.extensions.get::<usize>().unwrap();
        let State {
            rng,
            records,
            faults,
            fault_rate,
            ..
        } = &mut *self.0.lock().unwrap();
        let drawn = rng
            .random_bool(*fault_rate)
            .then(|| *faults.choose(rng).unwrap());
        let has_effect = drawn.is_none_or(|(_, can)| can && rng.random());
        let fault = drawn.map(|(fault, _)| fault);
        let frames_to_read = rng.random_range(0..3);
        let hint = time(rng, 200.0);
        let latency = if fault == Some(Fault::Stall) {
            Duration::from_secs(900)
        } else {
            time(rng, 3.0)
        };

        let record = &mut records[id];
        record.came_early |= record.not_before > Some(Instant::now());
        record.arrivals.push(Instant::now());
        record.faults.push(fault);

        let this = self.clone();
        Box::pin(async move {
            if has_effect {
                let body = body.collect().await?.to_bytes();
                this.apply(id, head.headers.get("idempotency-key"), &body);
            } else {
                for _ in 0..frames_to_read {
                    body.frame().await.transpose()?;
                }
            }
            sleep(latency).await;
            this.answer(id, fault.unwrap_or(Fault::Status(200)), hint)
        })
    }
}
