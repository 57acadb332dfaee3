//! The model upstream. Times are seconds from the start of the run.

use std::{
    ops::Range,
    sync::{Arc, Mutex},
    time::Duration,
};

use http::{Response, StatusCode, header::RETRY_AFTER};
use rand::{RngExt, SeedableRng, rngs::StdRng};
use tokio::time::{Instant, sleep};

use super::{Attempt, Scenario};

/// The request body that marks a call as one that a [`Model::Partial`] serves.
pub(super) const HEALTHY: &str = "healthy";

/// How the upstream answers. Times are in seconds, and a hint is a `Retry-After`.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs, reason = "each variant explains its fields")]
pub enum Model {
    /// A random `share` of attempts gets 503.
    Flaky { share: f64 },
    /// Every attempt gets 503 `during` this time.
    Outage { during: Range<f64> },
    /// One queue serves `rate` attempts a second, abandoned ones too, and none in the `stall`.
    Queue { rate: f64, stall: Range<f64> },
    /// A token bucket. With a `change`, it takes on the second figure as its rate at the first.
    Bucket {
        rate: f64,
        burst: f64,
        hint: Option<u64>,
        change: Option<(f64, f64)>,
    },
    /// `limit` attempts in each `window`; the rest get 429 and a hint to the window's end.
    Window { limit: u32, window: f64 },
    /// Every attempt gets 429 in the `storm`, and a random `share` after it, however few there are.
    Random {
        storm: f64,
        share: f64,
        hint: Option<u64>,
    },
    /// Healthy calls are served, and all others get 429.
    Partial { hint: Option<u64> },
    /// A `share` of attempts takes the `slow` time, the rest the round trip give or take half.
    SlowTail { share: f64, slow: f64 },
}

/// A running [`Model`], and the record of what it received.
#[derive(Clone, Debug)]
pub(super) struct Upstream {
    start: Instant,
    state: Arc<Mutex<State>>,
}

#[derive(Debug)]
struct State {
    model: Model,
    round_trip: f64,
    work: f64,
    rng: StdRng,
    /// What has been used of the bucket or window, as of `counted`.
    used: f64,
    counted: f64,
    queue_free: f64,
    attempts: Vec<Attempt>,
}

struct Answer {
    status: StatusCode,
    hint: Option<u64>,
    takes: f64,
}

impl Upstream {
    pub(super) fn new(scenario: &Scenario, start: Instant) -> Self {
        let state = State {
            model: scenario.model.clone(),
            round_trip: scenario.round_trip.as_secs_f64(),
            work: scenario.work.as_secs_f64(),
            rng: StdRng::seed_from_u64(1),
            used: 0.0,
            counted: 0.0,
            queue_free: 0.0,
            attempts: Vec::new(),
        };
        Self {
            start,
            state: Arc::new(Mutex::new(state)),
        }
    }

    pub(super) async fn serve(self, healthy: bool) -> Response<String> {
        let answer = self
            .state
            .lock()
            .unwrap()
            .receive(healthy, self.start.elapsed().as_secs_f64());
        sleep(Duration::from_secs_f64(answer.takes)).await;
        let mut response = Response::new(String::new());
        *response.status_mut() = answer.status;
        response
            .headers_mut()
            .extend(answer.hint.map(|hint| (RETRY_AFTER, hint.into())));
        response
    }

    pub(super) fn take_attempts(&self) -> Vec<Attempt> {
        std::mem::take(&mut self.state.lock().unwrap().attempts)
    }
}

impl State {
    fn receive(&mut self, healthy: bool, now: f64) -> Answer {
        let answer = self.answer(healthy, now);
        self.attempts.push(Attempt {
            at: now,
            refused: answer.status == StatusCode::TOO_MANY_REQUESTS,
        });
        answer
    }

    fn answer(&mut self, healthy: bool, now: f64) -> Answer {
        let takes = self.round_trip;
        let work = self.work;
        let ok = |takes| Answer {
            status: StatusCode::OK,
            hint: None,
            takes: takes + work,
        };
        let failure = Answer {
            status: StatusCode::SERVICE_UNAVAILABLE,
            hint: None,
            takes,
        };
        let refusal = |hint| Answer {
            status: StatusCode::TOO_MANY_REQUESTS,
            hint,
            takes,
        };
        match self.model.clone() {
            Model::Flaky { share } if self.rng.random_bool(share) => failure,
            Model::Outage { during } if during.contains(&now) => failure,
            Model::Random { storm, share, hint } if now < storm || self.rng.random_bool(share) => {
                refusal(hint)
            }
            Model::Partial { hint } if !healthy => refusal(hint),
            Model::Queue { rate, stall } => {
                let turn = self.queue_free.max(now);
                let turn = if stall.contains(&turn) {
                    stall.end
                } else {
                    turn
                };
                self.queue_free = turn + 1.0 / rate;
                ok(turn - now + takes)
            }
            Model::Bucket {
                rate,
                burst,
                hint,
                change,
            } => {
                let rate = change
                    .filter(|(at, _)| now >= *at)
                    .map_or(rate, |(_, rate)| rate);
                self.used = (self.used - (now - self.counted) * rate).max(0.0);
                if self.take(burst, now) {
                    ok(takes)
                } else {
                    refusal(hint)
                }
            }
            Model::Window { limit, window } => {
                let began = (now / window).floor() * window;
                if self.counted < began {
                    self.used = 0.0;
                }
                let hint = (began + window - now).ceil() as u64;
                if self.take(limit.into(), now) {
                    ok(takes)
                } else {
                    refusal(Some(hint))
                }
            }
            Model::SlowTail { share, slow } if self.rng.random_bool(share) => ok(slow),
            Model::SlowTail { .. } => ok(takes * self.rng.random_range(0.5..1.5)),
            _ => ok(takes),
        }
    }

    fn take(&mut self, allowed: f64, now: f64) -> bool {
        self.counted = now;
        let fits = self.used + 1.0 <= allowed + 1e-9;
        self.used += f64::from(fits);
        fits
    }
}
