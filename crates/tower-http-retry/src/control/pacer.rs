//! The pacer of one account: one call's rate limit is news for its siblings.

use std::time::Duration;

use tokio::time::Instant;

use super::{
    Ask, Purpose, Reason, Refusal, Ticket, later,
    line::{Opening, Valve},
    next_token,
    scope::Route,
    seconds_between,
    table::Expiring,
};

const ENGAGE_AT: u32 = 6;
const FIRST_RATE: f64 = 10.0;
const MIN_RATE: f64 = 0.1;
const OVERSHOOT: f64 = 0.03;
const PLATEAU: f64 = 25.0;
const PROBE_EVERY: Duration = Duration::from_millis(200);
const LONG_HOLD: Duration = Duration::from_secs(2);
const FORGET_AFTER: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub(super) struct Pacer {
    /// What the refused calls have in common.
    route: Route,
    /// Rises with each refusal and halves with each success.
    pressure: u32,
    engage_at: u32,
    needed_until: Instant,
    pace: Option<Pace>,
}

#[derive(Debug)]
struct Pace {
    base: Option<f64>,
    lag: f64,
    tokens: f64,
    counted: Instant,
    hold: Instant,
    next_probe: Instant,
    serial: u32,
    cut: Instant,
    clean: u32,
    mark: (u32, Instant),
    refused: u32,
    doubt: u32,
    succeeded: bool,
}

impl Pacer {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            route: Route::default(),
            pressure: 0,
            engage_at: ENGAGE_AT,
            needed_until: now,
            pace: None,
        }
    }

    /// Whether calls to `route` are being paced.
    pub(super) fn covers(&self, route: Route) -> bool {
        self.pace.is_some() && self.route.covers(route)
    }

    /// Notes a refusal. Returns whether the call in front should look again.
    pub(super) fn refused(
        &mut self,
        route: Route,
        ticket: &Ticket,
        hint: Option<Duration>,
        now: Instant,
    ) -> bool {
        let fresh = self.pressure == 0 && self.pace.is_none();
        self.route = if fresh {
            route
        } else {
            self.route.common(route)
        };
        self.pressure = self.pressure.saturating_add(1);
        let hold = later(now, hint.unwrap_or_default());
        self.needed_until = self.needed_until.max(hold);
        let lag = seconds_between(ticket.sent, now).max(0.01);
        let Some(pace) = &mut self.pace else {
            if self.pressure >= self.engage_at {
                self.pace = Some(Pace {
                    base: None,
                    lag,
                    tokens: 0.0,
                    counted: now,
                    hold,
                    next_probe: now,
                    serial: 0,
                    cut: now,
                    clean: 0,
                    mark: (0, now),
                    refused: 0,
                    doubt: 0,
                    succeeded: false,
                });
            }
            return false;
        };
        if let Some(serial) = ticket.serial {
            if ticket.sent > pace.cut && ticket.sent >= pace.hold {
                let accepted = serial
                    .wrapping_sub(pace.mark.0)
                    .saturating_sub(pace.refused + 1);
                let measured =
                    f64::from(accepted) / seconds_between(pace.mark.1, ticket.sent).max(0.001);
                pace.base = Some(
                    measured
                        .max(pace.base.unwrap_or(FIRST_RATE) / 2.0)
                        .max(MIN_RATE),
                );
                pace.doubt = if accepted < 8 {
                    pace.doubt + u32::from(pace.succeeded)
                } else {
                    0
                };
                (pace.mark, pace.refused, pace.cut, pace.clean) =
                    ((serial, ticket.sent), 0, now, 0);
                (pace.lag, pace.tokens, pace.counted, pace.succeeded) = (lag, 0.0, now, false);
            } else {
                pace.refused = pace.refused.saturating_add(1);
            }
        }
        if now >= pace.hold && (self.pressure >= ENGAGE_AT || hold > now + LONG_HOLD) {
            pace.hold = hold;
        }
        if pace.doubt >= 4 {
            self.let_go();
        }
        true
    }

    /// Notes a success. Returns whether the call in front should look again.
    pub(super) fn accepted(&mut self, route: Route, ticket: &Ticket, _: Instant) -> bool {
        if !self.route.covers(route) {
            return false;
        }
        self.pressure /= 2;
        let Some(pace) = self.pace.as_mut().filter(|_| ticket.serial.is_some()) else {
            return false;
        };
        pace.succeeded = true;
        let mixed = ticket.sent > pace.cut && ticket.sent + LONG_HOLD < pace.hold;
        if mixed {
            self.let_go();
        }
        mixed
    }

    fn let_go(&mut self) {
        (self.pace, self.pressure) = (None, 0);
        self.engage_at = self.engage_at.saturating_mul(8);
    }
}

impl Pace {
    fn rate(&self) -> f64 {
        let clean = f64::from(self.clean);
        let affordable = self.base.unwrap_or(FIRST_RATE) + OVERSHOOT * clean / self.lag;
        self.base.map_or(affordable, |base| {
            affordable.min(base * (0.05 * (clean / PLATEAU - 1.0).powi(3)).exp())
        })
    }
}

impl Valve for Pacer {
    fn opening(&mut self, ask: Ask, since: Instant, now: Instant) -> Opening {
        let Some(pace) = &mut self.pace else {
            return Opening::Now;
        };
        if now.max(pace.hold) >= ask.latest {
            let retry_after = (pace.hold > now).then(|| pace.hold.saturating_duration_since(now));
            return match ask.purpose {
                Purpose::First => Opening::Bypass,
                _ => Opening::Never(Refusal {
                    reason: Reason::Paced,
                    retry_after,
                }),
            };
        }
        if now < pace.hold {
            let probe = ask.purpose == Purpose::First
                && !ask.last
                && since == now
                && now >= pace.next_probe
                && now + LONG_HOLD < pace.hold;
            return if probe {
                Opening::Bypass
            } else {
                Opening::At(pace.hold)
            };
        }
        let rate = pace.rate();
        let room = 1.0 + OVERSHOOT * f64::from(pace.clean) + rate * 0.002;
        pace.tokens = (pace.tokens + rate * seconds_between(pace.counted, now)).min(room);
        pace.counted = pace.counted.max(now);
        next_token(pace.tokens, rate, now).map_or(Opening::Now, |at| {
            self.needed_until = self.needed_until.max(at);
            Opening::At(at)
        })
    }

    fn pass(&mut self, ticket: &mut Ticket, now: Instant) {
        if let Some(pace) = &mut self.pace {
            pace.serial = pace.serial.wrapping_add(1);
            ticket.serial = Some(pace.serial);
            pace.next_probe = now + PROBE_EVERY;
            if now >= pace.hold {
                pace.tokens = (pace.tokens - 1.0).max(0.0);
                pace.clean = pace.clean.saturating_add(1);
            }
        }
    }
}

impl Expiring for Pacer {
    fn is_expired(&self, now: Instant) -> bool {
        now >= self.needed_until + FORGET_AFTER
    }
}
