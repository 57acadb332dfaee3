//! The scenarios, each as a function of the figures that a sweep varies.

use std::{ops::Range, time::Duration};

use super::{
    Measure::{self, Latency, Load, Refusals, Success, Time},
    Model, Scenario, Target, Tell, Traffic,
};

const ALWAYS: Range<f64> = 0.0..f64::INFINITY;

/// A figure of a scenario that can be scaled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Knob {
    /// Calls a second.
    Rate,
    /// The upstream's rate limit.
    Limit,
    /// The size of its token bucket.
    Burst,
    /// The length of an outage, stall, window, hint or slow answer.
    Length,
    /// The round trip.
    RoundTrip,
    /// The number of workers.
    Workers,
    /// The share of calls that fail, are slow, or are healthy among those that fail.
    Share,
}

impl Knob {
    /// Every knob.
    pub const ALL: [Self; 7] = [
        Self::Rate,
        Self::Limit,
        Self::Burst,
        Self::Length,
        Self::RoundTrip,
        Self::Workers,
        Self::Share,
    ];
}

/// A factor for each [`Knob`].
#[derive(Clone, Copy, Debug)]
pub struct Scale([f64; Knob::ALL.len()]);

impl Scale {
    /// The figures as they are stated.
    pub const STATED: Self = Self([1.0; Knob::ALL.len()]);

    /// The same, with one figure multiplied by `factor`.
    pub fn with(mut self, knob: Knob, factor: f64) -> Self {
        self.0[knob as usize] *= factor;
        self
    }

    fn of(self, knob: Knob, stated: f64) -> f64 {
        stated * self.0[knob as usize]
    }

    fn hint(self, stated: f64) -> Option<u64> {
        Some(self.of(Knob::Length, stated).ceil() as u64)
    }

    fn steady(self, rate: f64, seconds: f64) -> Traffic {
        Traffic::Steady {
            rate: self.of(Knob::Rate, rate),
            seconds,
        }
    }

    fn batch(self) -> Traffic {
        Traffic::Batch {
            workers: self.of(Knob::Workers, 100.0) as usize,
            calls: BATCH as usize,
        }
    }

    /// The milliseconds within which a call counts as not delayed.
    fn prompt(self) -> f64 {
        self.of(Knob::RoundTrip, 20.0) + 5.0
    }

    fn scenario<const N: usize>(
        self,
        name: &'static str,
        model: Model,
        traffic: Traffic,
        targets: [(Measure, f64); N],
    ) -> Scenario {
        Scenario {
            name,
            model,
            traffic,
            healthy: (1.0, Tell::Route),
            round_trip: Duration::from_millis(self.of(Knob::RoundTrip, 20.0).round() as u64),
            work: Duration::ZERO,
            processes: 1,
            concurrency_limit: None,
            attempt_timeout: None,
            hedge: false,
            targets: targets
                .map(|(measure, bound)| Target { measure, bound })
                .into(),
        }
    }
}

const BATCH: f64 = 3000.0;

/// The twelve scenarios of the main table.
pub const MAIN: [fn(Scale) -> Scenario; 12] = [
    flaky,
    blip,
    dead,
    overload,
    bucket,
    bucket_without_hint,
    window,
    random,
    bystander_route,
    bystander_tenant,
    bystander_url,
    slow_tail,
];

/// Other common shapes of traffic and limits.
pub const FURTHER: [fn(Scale) -> Scenario; 15] = [
    all_at_once,
    slow_answers,
    few_workers,
    shared_limit,
    lifted_limit,
    lowered_limit,
    low_limit,
    small_burst,
    no_burst,
    steady_excess,
    random_batch,
    storm,
    storm_batch,
    bystander_url_with_short_hint,
    bystander_url_without_hint,
];

/// The percentage to ask for where four attempts may all fail by chance.
fn success_by_luck(share: f64) -> f64 {
    (100.0 - 250.0 * share.powi(4)).min(99.9)
}

/// 10% get 503.
pub fn flaky(scale: Scale) -> Scenario {
    let share = scale.of(Knob::Share, 0.1);
    let targets = [
        (Success(ALWAYS), success_by_luck(share)),
        (Load(ALWAYS), 1.008 / (1.0 - share)),
    ];
    scale.scenario(
        "Flaky",
        Model::Flaky { share },
        scale.steady(200.0, 60.0),
        targets,
    )
}

/// All get 503 for 5 s of 30.
pub fn blip(scale: Scale) -> Scenario {
    let during = 10.0..10.0 + scale.of(Knob::Length, 5.0);
    let targets = [(Success(during.clone()), 99.0), (Load(during.clone()), 1.1)];
    scale.scenario(
        "Blip",
        Model::Outage { during },
        scale.steady(200.0, 30.0),
        targets,
    )
}

/// All get 503.
pub fn dead(scale: Scale) -> Scenario {
    let targets = [
        (Load(ALWAYS), 1.03),
        (Latency(100.0, 30.0..f64::INFINITY), 1000.0),
    ];
    scale.scenario(
        "Dead",
        Model::Outage { during: ALWAYS },
        scale.steady(200.0, 60.0),
        targets,
    )
}

/// A server at 80% of its capacity stalls for 5 s, and does abandoned work too.
pub fn overload(scale: Scale) -> Scenario {
    let stall = scale.of(Knob::Length, 5.0);
    let model = Model::Queue {
        rate: scale.of(Knob::Rate, 100.0),
        stall: 10.0..10.0 + stall,
    };
    // Even with no retries, the backlog takes four times the stall to clear.
    let recovered = 10.0 + 8.0 * stall.max(5.0);
    let targets = [(Success(recovered..f64::INFINITY), 100.0)];
    Scenario {
        attempt_timeout: Some(Duration::from_secs(1)),
        ..scale.scenario("Overload", model, scale.steady(80.0, 240.0), targets)
    }
}

/// A batch against a token bucket, whose rate may change by a factor after a third of the calls.
fn batch_against_bucket(
    name: &'static str,
    scale: Scale,
    hint: Option<u64>,
    factor: f64,
) -> Scenario {
    let (rate, burst) = (
        scale.of(Knob::Limit, 50.0),
        scale.of(Knob::Burst, 50.0).max(1.0),
    );
    let change = (BATCH / 3.0 / rate, rate * factor);
    let ideal = change.0 + (BATCH * 2.0 / 3.0 - burst) / change.1;
    let model = Model::Bucket {
        rate,
        burst,
        hint,
        change: Some(change),
    };
    let targets = [
        (Success(ALWAYS), 100.0),
        (Refusals, 0.1),
        (Time(ideal), 1.15),
    ];
    scale.scenario(name, model, scale.batch(), targets)
}

/// 3,000 calls from 100 workers against 50 a second, with `Retry-After: 1`.
pub fn bucket(scale: Scale) -> Scenario {
    batch_against_bucket("Token bucket", scale, scale.hint(1.0), 1.0)
}

/// The same, with no `Retry-After`.
pub fn bucket_without_hint(scale: Scale) -> Scenario {
    batch_against_bucket("Token bucket, no hint", scale, None, 1.0)
}

/// The same batch against 600 a minute.
pub fn window(scale: Scale) -> Scenario {
    let (limit, window) = (
        scale.of(Knob::Limit, 600.0).round(),
        scale.of(Knob::Length, 60.0),
    );
    let ideal = ((BATCH / limit).ceil() - 1.0) * window;
    let targets = [
        (Success(ALWAYS), 100.0),
        (Refusals, 0.1),
        (Time(ideal), 1.1),
    ];
    scale.scenario(
        "Fixed window",
        Model::Window {
            limit: limit as u32,
            window,
        },
        scale.batch(),
        targets,
    )
}

/// 10% get 429, at any rate.
pub fn random(scale: Scale) -> Scenario {
    let share = scale.of(Knob::Share, 0.1);
    let model = Model::Random {
        storm: 0.0,
        share,
        hint: scale.hint(1.0),
    };
    let targets = [
        (Success(ALWAYS), success_by_luck(share)),
        (Latency(50.0, ALWAYS), scale.prompt()),
    ];
    scale.scenario("Random 429s", model, scale.steady(200.0, 60.0), targets)
}

fn bystander(name: &'static str, scale: Scale, tell: Tell) -> Scenario {
    let model = Model::Partial {
        hint: scale.hint(20.0),
    };
    let targets = [
        (Success(ALWAYS), 100.0),
        (Latency(99.0, ALWAYS), scale.prompt()),
    ];
    Scenario {
        healthy: (scale.of(Knob::Share, 0.1), tell),
        ..scale.scenario(name, model, scale.steady(200.0, 60.0), targets)
    }
}

/// One route, with 90% of the calls, gets 429; another is well.
pub fn bystander_route(scale: Scale) -> Scenario {
    bystander("Bystander route", scale, Tell::Route)
}

/// One credential, with 90% of the calls, gets 429; another is well.
pub fn bystander_tenant(scale: Scale) -> Scenario {
    bystander("Bystander tenant", scale, Tell::Credential)
}

/// 70% of the calls to one URL get 429, and their heads look like the rest.
pub fn bystander_url(scale: Scale) -> Scenario {
    let model = Model::Partial {
        hint: scale.hint(20.0),
    };
    let targets = [
        (Success(ALWAYS), 100.0),
        (Latency(95.0, ALWAYS), scale.prompt()),
    ];
    Scenario {
        healthy: (scale.of(Knob::Share, 0.3), Tell::Nothing),
        ..scale.scenario(
            "Bystander on one URL",
            model,
            scale.steady(20.0, 240.0),
            targets,
        )
    }
}

/// 2% take 1 s, and hedging is on.
pub fn slow_tail(scale: Scale) -> Scenario {
    let model = Model::SlowTail {
        share: scale.of(Knob::Share, 0.02),
        slow: scale.of(Knob::Length, 1.0),
    };
    let targets = [
        (Latency(99.0, ALWAYS), scale.of(Knob::RoundTrip, 100.0)),
        (Load(ALWAYS), 1.06),
    ];
    Scenario {
        hedge: true,
        ..scale.scenario("Slow tail", model, scale.steady(200.0, 60.0), targets)
    }
}

/// The token bucket, with all calls made at once above a `concurrency_limit` of 64.
pub fn all_at_once(scale: Scale) -> Scenario {
    Scenario {
        name: "All at once",
        traffic: Traffic::Batch {
            workers: BATCH as usize,
            calls: BATCH as usize,
        },
        concurrency_limit: Some(scale.of(Knob::Workers, 64.0) as usize),
        ..bucket(scale)
    }
}

/// The same, where a success takes 1 s, so that the `concurrency_limit` is nearly reached too.
pub fn slow_answers(scale: Scale) -> Scenario {
    let work = 1.0 / scale.of(Knob::Limit, 1.0);
    Scenario {
        name: "All at once, slow answers",
        work: Duration::from_secs_f64(work),
        concurrency_limit: Some(64),
        ..all_at_once(scale)
    }
}

/// The token bucket with no hint, and only six workers.
pub fn few_workers(scale: Scale) -> Scenario {
    batch_against_bucket("Six workers", scale.with(Knob::Workers, 0.06), None, 1.0)
}

/// The token bucket, with the workers spread over four processes.
pub fn shared_limit(scale: Scale) -> Scenario {
    Scenario {
        name: "Four processes",
        processes: 4,
        ..bucket(scale)
    }
}

/// The token bucket, which lets 20 times as much through after a third of the calls.
pub fn lifted_limit(scale: Scale) -> Scenario {
    batch_against_bucket("Limit lifted", scale, scale.hint(1.0), 20.0)
}

/// The token bucket, which lets a fifth as much through after a third of the calls.
pub fn lowered_limit(scale: Scale) -> Scenario {
    batch_against_bucket("Limit lowered", scale, scale.hint(1.0), 0.2)
}

/// A bucket of 2 a second and a burst of 5, with no hint and 20 workers.
pub fn low_limit(scale: Scale) -> Scenario {
    let scale = scale
        .with(Knob::Limit, 0.04)
        .with(Knob::Burst, 0.1)
        .with(Knob::Workers, 0.2);
    batch_against_bucket("Low limit", scale, None, 1.0)
}

/// A short job: 200 a second and a burst of 20, close by.
pub fn small_burst(scale: Scale) -> Scenario {
    let scale = scale
        .with(Knob::Limit, 4.0)
        .with(Knob::Burst, 0.4)
        .with(Knob::RoundTrip, 0.25);
    batch_against_bucket("Small burst", scale, scale.hint(1.0), 1.0)
}

/// A limit of 50 a second that allows no burst at all.
pub fn no_burst(scale: Scale) -> Scenario {
    batch_against_bucket(
        "No burst",
        scale.with(Knob::Burst, 0.0),
        scale.hint(1.0),
        1.0,
    )
}

/// The token bucket, with calls that keep coming at one and a half times its rate.
pub fn steady_excess(scale: Scale) -> Scenario {
    let rate = scale.of(Knob::Limit, 75.0);
    Scenario {
        name: "Steady excess",
        traffic: Traffic::Steady {
            rate,
            seconds: BATCH / rate,
        },
        ..bucket(scale)
    }
}

/// A batch of which 15% get 429 at any rate, so that pacing could only slow it.
pub fn random_batch(scale: Scale) -> Scenario {
    Scenario {
        name: "Random 429s, batch",
        traffic: scale.batch(),
        ..random(scale.with(Knob::Share, 1.5))
    }
}

/// All get 429 for 10 s, and 3% after that at any rate. The pacer must get out of the way.
pub fn storm(scale: Scale) -> Scenario {
    let storm = scale.of(Knob::Length, 10.0);
    let model = Model::Random {
        storm,
        share: scale.of(Knob::Share, 0.03),
        hint: Some(1),
    };
    let after = storm + 90.0..f64::INFINITY;
    let targets = [
        (Success(ALWAYS), 99.0),
        (Latency(50.0, after), scale.prompt()),
    ];
    scale.scenario(
        "Storm, then noise",
        model,
        scale.steady(200.0, storm + 110.0),
        targets,
    )
}

/// A batch of which all get 429 for 30 s, with no hint, and none after that.
pub fn storm_batch(scale: Scale) -> Scenario {
    let storm = scale.of(Knob::Length, 30.0);
    let model = Model::Random {
        storm,
        share: 0.0,
        hint: None,
    };
    let targets = [(Success(ALWAYS), 99.9), (Time(storm + 10.0), 1.25)];
    scale.scenario("Storm, batch", model, scale.batch(), targets)
}

/// The bystanders on one URL, with `Retry-After: 1`.
pub fn bystander_url_with_short_hint(scale: Scale) -> Scenario {
    Scenario {
        name: "Bystander on one URL, 1 s hint",
        ..bystander_url(scale.with(Knob::Length, 0.05))
    }
}

/// The bystanders on one URL, with no `Retry-After`.
pub fn bystander_url_without_hint(scale: Scale) -> Scenario {
    Scenario {
        name: "Bystander on one URL, no hint",
        model: Model::Partial { hint: None },
        ..bystander_url(scale)
    }
}
