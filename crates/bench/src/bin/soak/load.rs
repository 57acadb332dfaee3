//! The clients, and the steady stream of calls through them.

use std::time::Duration;

use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::{TokioExecutor, TokioTimer},
};
use tokio::{
    task::JoinSet,
    time::{Instant, MissedTickBehavior, interval, sleep},
};
use tower::{BoxError, Layer, limit::ConcurrencyLimit};
use tower_http_retry::{Counters, RetryLayer};

use crate::{
    call::{DEADLINE, Plan, Stack},
    ledger::Ledger,
    servers::ROUTES,
    tally::Tally,
};

const BETWEEN_CALLS: Duration = Duration::from_millis(5);
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(2);
/// Low enough that calls sometimes queue.
const CONCURRENCY: usize = 8;
/// For hyper to let go of the last bodies.
const SETTLE: Duration = Duration::from_secs(2);

pub(crate) struct Load {
    /// Without a declaration, and with one.
    layers: [RetryLayer; 2],
    /// For each route, its port and a stack of each layer.
    routes: Vec<(u16, [Stack; 2])>,
}

impl Load {
    pub(crate) fn new(ports: [u16; ROUTES.len()]) -> Self {
        let layers = [false, true].map(|declared| {
            RetryLayer::builder()
                .deadline(DEADLINE)
                .attempt_timeout(ATTEMPT_TIMEOUT)
                .upstream_deduplicates(declared)
                .build()
        });
        let stacks = ROUTES.iter().map(|route| {
            let mut connector = HttpConnector::new();
            connector.set_nodelay(true);
            let client = Client::builder(TokioExecutor::new())
                .http2_only(route.http2)
                .pool_timer(TokioTimer::new())
                .build(connector);
            let limited = ConcurrencyLimit::new(client, CONCURRENCY);
            layers.each_ref().map(|layer| layer.layer(limited.clone()))
        });
        let routes = ports.into_iter().zip(stacks).collect();
        Self { layers, routes }
    }

    /// Starts calls for `time`, however slow the earlier ones are, and waits for them all.
    pub(crate) async fn run(&self, time: Duration, ledger: &Ledger) -> Result<Tally, BoxError> {
        let end = Instant::now() + time;
        let mut ticks = interval(BETWEEN_CALLS);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
        let (mut calls, mut tally, mut id) = (JoinSet::new(), Tally::default(), 0);
        loop {
            tokio::select! {
                _ = ticks.tick(), if Instant::now() < end => {
                    id += 1;
                    let plan = Plan::of(id);
                    let (port, stacks) = &self.routes[plan.route];
                    let stack = stacks[usize::from(plan.is_declared())].clone();
                    calls.spawn(plan.run(stack, *port));
                }
                Some(finished) = calls.join_next() => tally.add(finished??, ledger),
                else => return Ok(tally),
            }
        }
    }

    /// One of the counters, over both layers.
    pub(crate) fn total(&self, counter: fn(Counters) -> u64) -> u64 {
        self.layers
            .iter()
            .map(RetryLayer::counters)
            .map(counter)
            .sum()
    }

    /// Reads what the layers still hold while their connections are open, and then closes those.
    pub(crate) async fn leftovers(self) -> Option<String> {
        sleep(SETTLE).await;
        let queued = self.total(|counters| counters.queued as u64);
        let waiting = self.total(|counters| counters.waiting as u64);
        let held = self.total(|counters| counters.held_bytes as u64);
        let left = format!("{queued} calls queued, {waiting} waiting and {held} bytes held");
        println!("At the end the layers have {left}.");
        (queued + waiting + held > 0).then(|| format!("the layers still have {left}"))
    }
}
