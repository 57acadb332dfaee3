//! Tells a pool from a service, by what waiting does to the number of calls.
//!
//! A pool's workers wait for their calls, so its backlog stops growing. A service's goes on.

use super::{MEMORY, QUIET, Seconds};

/// Standard deviations by which a backlog must pass its last mark to have grown.
const MARGIN: f64 = 2.0;
/// The most that one step of growth counts for, so that a few jumps do not add up to a trend.
const LONGEST_STEP: Seconds = 6.0;
/// The share of calls that may leave unserved without counting as growth.
const ATTRITION: f64 = 0.03;

/// For so long a service's calls are shed. Then its backlog must grow again, which a pool's cannot.
const RETEST: Seconds = 20.0;
/// A backlog must stand still for this share of the time that it grew, to count as steady.
const SETTLING: f64 = 0.2;

#[derive(Debug, Default)]
pub(super) struct Backlog {
    /// The calls in progress, and all that there have been.
    pub(super) calls: f64,
    pub(super) joined: u64,
    called_at: Seconds,
    /// Calls that were given up or cancelled. Had they gone on waiting, they would still be here.
    unserved: f64,
    unserved_at: Seconds,
    /// The most calls that were not in flight at one time, and when that last rose.
    most_waiting: f64,
    rose_at: Seconds,
    /// The size at the last step of growth, and its time.
    mark: f64,
    marked_at: Seconds,
    /// For how long the backlog has been growing.
    growth: Seconds,
    /// Until when calls are shed.
    sheds_until: Option<Seconds>,
    /// Whether shedding has stopped until the backlog grows again.
    is_retested: bool,
}

impl Backlog {
    pub(super) fn new(now: Seconds) -> Self {
        Self {
            called_at: now,
            rose_at: now,
            marked_at: now,
            ..Self::default()
        }
    }

    /// Counts a call, and says whether the backlog has grown by more than chance.
    pub(super) fn on_call(&mut self, is_new: bool, in_flight: f64, now: Seconds) -> bool {
        self.calls += 1.0;
        self.joined += 1;
        if !is_new {
            // It was there before the trouble, so it is no growth.
            self.mark += 1.0;
            return false;
        }
        self.called_at = now;
        if now > self.marked_at + MEMORY {
            self.growth = 0.0;
        }
        if self.sheds_until.take_if(|until| now > *until).is_some() {
            self.unserved = 0.0;
            self.mark = self.calls;
            self.marked_at = now;
            self.is_retested = true;
        }
        let size = self.calls + self.unserved;
        if size - in_flight > self.most_waiting {
            self.most_waiting = size - in_flight;
            self.rose_at = now;
        }
        let has_grown = size > self.mark + MARGIN * (self.mark + 1.0).sqrt();
        if has_grown {
            self.growth += (now - self.marked_at).min(LONGEST_STEP);
            self.mark = size;
            self.is_retested = false;
            self.marked_at = now;
        }
        has_grown
    }

    /// Forgets a backlog that has drained, or its size would hide the growth of the next one.
    pub(super) fn forget_if_drained(&mut self, now: Seconds) {
        let is_small = self.calls < self.mark / 2.0 - MARGIN * self.mark.sqrt();
        if is_small && now > self.unserved_at + QUIET {
            self.mark = self.calls;
            self.most_waiting = 0.0;
            self.unserved = 0.0;
        }
    }

    pub(super) fn on_end(&mut self, was_served: bool, now: Seconds) {
        self.calls -= 1.0;
        if was_served {
            self.unserved = (self.unserved - ATTRITION).max(0.0);
        } else {
            self.unserved += 1.0;
            self.unserved_at = now;
        }
    }

    /// Whether new calls have stopped coming.
    pub(super) fn is_idle(&self, now: Seconds) -> bool {
        now > self.called_at + QUIET
    }

    /// Whether the callers seem to be held back, as a pool's are.
    pub(super) fn is_steady(&self, now: Seconds) -> bool {
        self.is_idle(now)
            || now > self.rose_at.max(self.marked_at) + QUIET + self.growth.min(MEMORY) * SETTLING
    }

    /// Whether to shed calls, since the backlog has grown for longer than a pool's would.
    pub(super) fn sheds(&mut self, proof: Seconds, now: Seconds) -> bool {
        let sheds = self.growth >= proof && !self.is_retested;
        if sheds {
            self.sheds_until.get_or_insert(now + RETEST);
        }
        sheds
    }
}
