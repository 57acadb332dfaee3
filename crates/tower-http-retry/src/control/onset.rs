//! Telling when refusals have become a pattern, and so are worth pacing for.

use tokio::time::Instant;

use super::{Purpose, scope::Route, seconds_between};

/// Six refusals in a row reach this, or a few more among successes. Random ones hardly ever do.
const THRESHOLD: f64 = 5.5;
/// What is left of the pressure after a success.
const RELIEF: f64 = 0.75;
/// In seconds. Refusals that are far apart never add up.
const HALF_LIFE: f64 = 10.0;
/// The refused retries that each success makes up for. A tenth refused at random causes half that.
const FORGIVEN: f64 = 0.025;

#[derive(Debug)]
pub(super) struct Onset {
    /// What the refused calls have in common.
    route: Route,
    threshold: f64,
    pressure: f64,
    /// Refused retries. A few workers are never refused six times in a row, since each then
    /// sleeps, but they keep coming back too early.
    relapses: f64,
    /// Whether a retry has succeeded. If none does, the calls are refused for what they are.
    waiting_helps: bool,
    refused_calls: u32,
    last_refusal: Instant,
    since: Instant,
    successes: f64,
}

impl Onset {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            route: Route::default(),
            threshold: THRESHOLD,
            pressure: 0.0,
            relapses: 0.0,
            waiting_helps: false,
            refused_calls: 0,
            last_refusal: now,
            since: now,
            successes: 0.0,
        }
    }

    pub(super) fn refused(&mut self, route: Route, purpose: Purpose, now: Instant) {
        // Earlier refusals that have all been made up for have nothing to do with this one.
        self.route = if self.pressure + self.relapses < 0.5 {
            route
        } else {
            self.route.common(route)
        };
        let kept = 0.5_f64.powf(seconds_between(self.last_refusal, now) / HALF_LIFE);
        self.last_refusal = now;
        self.pressure = self.pressure * kept + 1.0;
        self.relapses = self.relapses * kept + f64::from(purpose == Purpose::RateLimitRetry);
        self.refused_calls = self
            .refused_calls
            .saturating_add((purpose == Purpose::First).into());
    }

    pub(super) fn succeeded(&mut self, route: Route, purpose: Purpose) {
        if !self.route.covers(route) {
            return;
        }
        self.pressure *= RELIEF;
        self.relapses = (self.relapses - FORGIVEN).max(0.0);
        self.waiting_helps |= purpose == Purpose::RateLimitRetry;
        self.successes += 1.0;
    }

    /// The route to pace, once its refusals call for that.
    pub(super) fn route_to_pace(&self) -> Option<Route> {
        let never_failed = self.threshold == THRESHOLD;
        let relapsing = never_failed && self.waiting_helps && self.relapses >= THRESHOLD;
        // A lone call has no siblings to warn.
        let is_due = self.refused_calls >= 2 && (relapsing || self.pressure >= self.threshold);
        is_due.then_some(self.route)
    }

    /// Starts a new count, and returns the successes a second of the old one.
    pub(super) fn pacing_began(&mut self, now: Instant) -> f64 {
        let rate = self.successes / seconds_between(self.since, now).max(1.0);
        *self = Self {
            threshold: self.threshold,
            ..Self::new(now)
        };
        rate
    }

    /// Raises the threshold beyond what so many refusals for each success reach by chance, retries
    /// and all.
    pub(super) fn pacing_failed(&mut self, odds: f64, now: Instant) {
        let threshold = (self.threshold * 2.0).max(THRESHOLD + 100.0 * odds.min(25.0));
        *self = Self {
            threshold,
            ..Self::new(now)
        };
    }
}
