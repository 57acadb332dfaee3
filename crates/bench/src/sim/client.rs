//! The clients that are compared.

use std::{sync::Arc, time::Duration};

use http::{Request, Response, StatusCode, header::RETRY_AFTER};
use tokio::time::{Sleep, sleep};
use tower::{
    BoxError, ServiceBuilder, ServiceExt,
    limit::ConcurrencyLimitLayer,
    retry::{
        Policy,
        backoff::{Backoff, ExponentialBackoff, ExponentialBackoffMaker, MakeBackoff},
        budget::{Budget, TpsBudget},
    },
    timeout::TimeoutLayer,
    util::{BoxCloneSyncService, rng::HasherRng},
};
use tower_http_retry::{Hedge, RetryLayer};

use super::{
    Scenario,
    upstream::{HEALTHY, Upstream},
};

pub(super) type Stack = BoxCloneSyncService<Request<String>, StatusCode, BoxError>;

const FIRST_BACKOFF: Duration = Duration::from_millis(500);

/// A way to handle failures. Those that retry make up to four attempts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Client {
    /// One attempt.
    NoRetries,
    /// Full jitter, obeying `Retry-After`.
    Backoff,
    /// The same, under a budget of 20% plus 10 a second that refuses when it is empty.
    Budget,
    /// `tower::retry` with that budget and tower's own backoff, which knows no `Retry-After`.
    Tower,
    /// `RetryLayer` with its defaults.
    Layer,
}

impl Client {
    /// All of them, in the order of the table.
    pub const ALL: [Self; 5] = [
        Self::NoRetries,
        Self::Backoff,
        Self::Budget,
        Self::Tower,
        Self::Layer,
    ];

    /// The name in tables and plots.
    pub fn name(self) -> &'static str {
        match self {
            Self::NoRetries => "No retries",
            Self::Backoff => "Backoff",
            Self::Budget => "Budget",
            Self::Tower => "tower::retry",
            Self::Layer => "RetryLayer",
        }
    }

    pub(super) fn stack(self, scenario: &Scenario, upstream: Upstream) -> Stack {
        let transport = ServiceBuilder::new()
            .option_layer(scenario.concurrency_limit.map(ConcurrencyLimitLayer::new))
            .service_fn(move |request: Request<String>| {
                let response = upstream.clone().serve(request.body() == HEALTHY);
                async { Ok::<_, BoxError>(response.await) }
            });
        if self == Self::Layer {
            let stack = ServiceBuilder::new()
                .layer(layer(scenario))
                .service(transport);
            return Stack::new(
                stack
                    .map_response(|response| response.status())
                    .map_err(BoxError::from),
            );
        }
        let stack = ServiceBuilder::new()
            .retry(Baseline::new(self))
            .option_layer(scenario.attempt_timeout.map(TimeoutLayer::new))
            .service(transport);
        Stack::new(stack.map_response(|response| response.status()))
    }
}

fn layer(scenario: &Scenario) -> RetryLayer {
    let mut builder = RetryLayer::builder();
    if let Some(timeout) = scenario.attempt_timeout {
        builder = builder.attempt_timeout(timeout);
    }
    if scenario.hedge {
        builder = builder.hedge(Hedge::default());
    }
    builder.build()
}

/// The policy of every client but the layer. `tower::retry` clones it for each call.
#[derive(Clone)]
struct Baseline {
    attempts: u32,
    max_attempts: u32,
    budget: Option<Arc<TpsBudget>>,
    uses_towers_backoff: bool,
    towers_backoff: Option<ExponentialBackoff>,
}

impl Baseline {
    fn new(client: Client) -> Self {
        let budget = || Arc::new(TpsBudget::new(Duration::from_secs(10), 10, 0.2));
        Self {
            attempts: 0,
            max_attempts: if client == Client::NoRetries { 1 } else { 4 },
            budget: matches!(client, Client::Budget | Client::Tower).then(budget),
            uses_towers_backoff: client == Client::Tower,
            towers_backoff: None,
        }
    }

    fn wait(&mut self, hint: Option<Duration>) -> Sleep {
        if !self.uses_towers_backoff {
            let backoff = (FIRST_BACKOFF * (1 << (self.attempts - 1))).mul_f64(rand::random());
            return sleep(backoff.max(hint.unwrap_or_default()));
        }
        // Made for each call, since clones of one would all draw the same jitter.
        let backoff = self.towers_backoff.get_or_insert_with(|| {
            ExponentialBackoffMaker::new(
                FIRST_BACKOFF / 2,
                FIRST_BACKOFF * 8,
                0.99,
                HasherRng::default(),
            )
            .expect("the bounds are in order")
            .make_backoff()
        });
        backoff.next_backoff()
    }
}

impl Policy<Request<String>, Response<String>, BoxError> for Baseline {
    type Future = Sleep;

    fn retry(
        &mut self,
        _: &mut Request<String>,
        outcome: &mut Result<Response<String>, BoxError>,
    ) -> Option<Sleep> {
        self.attempts += 1;
        if let (Some(budget), 1) = (&self.budget, self.attempts) {
            budget.deposit();
        }
        let response = outcome.as_ref().ok();
        let retry = response.is_none_or(|response| !response.status().is_success())
            && self.attempts < self.max_attempts
            && self.budget.as_ref().is_none_or(|budget| budget.withdraw());
        retry.then(|| self.wait(response.and_then(hint)))
    }

    fn clone_request(&mut self, request: &Request<String>) -> Option<Request<String>> {
        Some(request.clone())
    }
}

fn hint(response: &Response<String>) -> Option<Duration> {
    let seconds = response.headers().get(RETRY_AFTER)?.to_str().ok()?;
    seconds.parse().ok().map(Duration::from_secs)
}
