//! The callers: when they call, and with what.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use http::{Request, header::AUTHORIZATION};
use rand::{RngExt, SeedableRng, rngs::StdRng};
use tokio::{
    task::JoinSet,
    time::{Instant, sleep_until},
};
use tower::ServiceExt;

use super::{
    Call, Client, Run, Scenario,
    client::Stack,
    upstream::{HEALTHY, Upstream},
};

/// When calls are made.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs, reason = "each variant explains its fields")]
pub enum Traffic {
    /// `rate` calls a second for so many `seconds`, whatever becomes of them.
    Steady { rate: f64, seconds: f64 },
    /// `calls` in all, from `workers` that each make one at a time.
    Batch { workers: usize, calls: usize },
}

/// What in a request's head tells a healthy call from the others.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tell {
    /// The path: `/api/v1/good/N` against `/api/v1/bad/N`.
    Route,
    /// The `Authorization` header.
    Credential,
    /// Nothing.
    Nothing,
}

struct Callers {
    stacks: Vec<Stack>,
    healthy: (f64, Tell),
    start: Instant,
    next: AtomicUsize,
}

pub(super) async fn drive(scenario: &Scenario, client: Client) -> Run {
    let start = Instant::now();
    let upstream = Upstream::new(scenario, start);
    let callers = Arc::new(Callers {
        stacks: (0..scenario.processes)
            .map(|_| client.stack(scenario, upstream.clone()))
            .collect(),
        healthy: scenario.healthy,
        start,
        next: AtomicUsize::new(0),
    });
    let mut tasks = JoinSet::new();
    match scenario.traffic {
        Traffic::Steady { rate, seconds } => {
            for number in 0..(rate * seconds).round() as usize {
                sleep_until(start + Duration::from_secs_f64(number as f64 / rate)).await;
                let callers = Arc::clone(&callers);
                tasks.spawn(async move { vec![callers.call(number, number).await] });
            }
        }
        Traffic::Batch { workers, calls } => {
            for worker in 0..workers {
                tasks.spawn(Arc::clone(&callers).work(worker, calls));
            }
        }
    }
    Run {
        calls: tasks.join_all().await.concat(),
        attempts: upstream.take_attempts(),
    }
}

impl Callers {
    async fn work(self: Arc<Self>, worker: usize, total: usize) -> Vec<Call> {
        let mut calls = Vec::new();
        while let number = self.next.fetch_add(1, Relaxed)
            && number < total
        {
            calls.push(self.call(worker, number).await);
        }
        calls
    }

    async fn call(&self, caller: usize, number: usize) -> Call {
        let (share, tell) = self.healthy;
        let healthy = share >= 1.0 || StdRng::seed_from_u64(number as u64).random_bool(share);
        let kind = if healthy { "good" } else { "bad" };
        let request = match tell {
            Tell::Route => Request::get(format!("http://upstream/api/v1/{kind}/{number}")),
            Tell::Credential => Request::get(format!("http://upstream/api/v1/items/{number}"))
                .header(AUTHORIZATION, format!("Bearer {kind}")),
            Tell::Nothing => Request::get("http://upstream/api/v1/items"),
        };
        let body = if healthy { HEALTHY } else { "" };
        let request = request
            .body(body.to_owned())
            .expect("the request is well formed");
        let began = self.start.elapsed().as_secs_f64();
        let outcome = self.stacks[caller % self.stacks.len()]
            .clone()
            .oneshot(request)
            .await;
        Call {
            began,
            ended: self.start.elapsed().as_secs_f64(),
            succeeded: outcome.is_ok_and(|status| status.is_success()),
            healthy,
        }
    }
}
