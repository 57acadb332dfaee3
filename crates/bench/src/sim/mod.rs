//! Runs many calls against a model upstream in virtual time, and judges what came of them.
//!
//! A [`Scenario`] is an upstream, the traffic that it gets and the targets to meet. Running it with
//! a [`Client`] gives a [`Run`]. Only the clients' jitter differs from one run to the next.

mod client;
mod measure;
pub mod plot;
pub mod scenarios;
mod traffic;
mod upstream;

use std::time::Duration;

pub use self::{
    client::Client,
    measure::{Attempt, Call, Measure, Run, Target},
    traffic::{Tell, Traffic},
    upstream::Model,
};

/// An upstream, its traffic, and what a good client achieves there.
#[derive(Clone, Debug, PartialEq)]
pub struct Scenario {
    /// The name in tables.
    pub name: &'static str,
    /// How the upstream answers.
    pub model: Model,
    /// When calls are made.
    pub traffic: Traffic,
    /// The share of calls that a [`Model::Partial`] serves, and what marks them.
    pub healthy: (f64, Tell),
    /// The time that an answer takes when nothing delays it.
    pub round_trip: Duration,
    /// The further time that a success takes.
    pub work: Duration,
    /// How many independent clients share the traffic.
    pub processes: usize,
    /// A `concurrency_limit` beneath each client.
    pub concurrency_limit: Option<usize>,
    /// The time after which each client abandons an attempt.
    pub attempt_timeout: Option<Duration>,
    /// Whether the layer hedges.
    pub hedge: bool,
    /// What the layer must achieve.
    pub targets: Vec<Target>,
}

impl Scenario {
    /// Runs the scenario to its end, on a runtime of its own with a paused clock.
    pub fn run(&self, client: Client) -> Run {
        tokio::runtime::Builder::new_current_thread()
            .enable_time()
            .start_paused(true)
            .build()
            .expect("a runtime without I/O needs nothing that can fail")
            .block_on(traffic::drive(self, client))
    }

    /// Whether `run` meets every target.
    pub fn is_met_by(&self, run: &Run) -> bool {
        self.targets.iter().all(|target| target.is_met_by(run))
    }

    /// The figures that the targets are about.
    pub fn figures(&self, run: &Run) -> String {
        let figures = self
            .targets
            .iter()
            .map(|target| target.measure.describe(run));
        figures.collect::<Vec<_>>().join(", ")
    }
}
