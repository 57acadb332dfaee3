//! The pacer of one account: one call's rate limit is news for its siblings.
//!
//! It watches for the [`Onset`] of a limit. Then it holds the calls for the server's hint, and
//! lets them through at a [`Pace`]. It lets go when in enough [`Doubt`] that this does any good.

use std::{f64::consts::GOLDEN_RATIO, ops::Range, time::Duration};

use tokio::time::Instant;

use super::{
    Ask, Purpose, Reason, Refusal, Ticket,
    doubt::{Doubt, Trial, Verdict},
    later,
    line::{Opening, Valve},
    onset::Onset,
    pace::Pace,
    scope::Route,
    table::Entry,
};

/// The end of a hold that proves nothing, since hints are often rounded up.
const HINT_SLACK: Duration = Duration::from_secs(2);
/// Attempts a second. Trials that reach this have found no limit.
const UNLIMITED: f64 = 10_000.0;
const PROBE_EVERY: Duration = Duration::from_millis(200);
/// A first attempt stops waiting while it has a quarter of its time left, or this much.
const FIRST_ATTEMPT_ROOM: Duration = Duration::from_secs(2);
/// The pacer ends once nothing has been refused or has had to wait for this long.
const FORGET_AFTER: Duration = Duration::from_secs(30);
const LONGEST_WATCH: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub(super) struct Pacer {
    /// Watches the calls that are not being paced.
    onset: Onset,
    pacing: Option<Pacing>,
    needed_until: Instant,
}

#[derive(Debug)]
struct Pacing {
    route: Route,
    pace: Pace,
    hold: Range<Instant>,
    /// The longest hint so far, or `None` once a hint has proved not to hold for every call.
    trusted_hint: Option<Duration>,
    doubt: Doubt,
    trial: Option<Trial>,
    /// New calls beyond those that merely took the place of one that ended.
    newcomers: u32,
    last_sent: Instant,
    refusals: f64,
    successes: f64,
}

impl Pacer {
    /// Whether calls to `route` are being paced.
    pub(super) fn covers(&self, route: Route) -> bool {
        (self.pacing.as_ref()).is_some_and(|pacing| pacing.route.covers(route))
    }

    /// Notes a refusal. Returns whether the call in front should look again.
    pub(super) fn refused(
        &mut self,
        route: Route,
        ticket: &Ticket,
        hint: Option<Duration>,
        now: Instant,
    ) -> bool {
        let hint = hint.unwrap_or_default();
        // Without the cap, stray refusals with long hints could fill the table for days.
        self.needed_until = self.needed_until.max(now + hint.min(LONGEST_WATCH));
        if let Some(pacing) = self.pacing_of(route) {
            let verdict = pacing.refused(ticket, hint, now);
            self.act_on(verdict, now);
            return true;
        }
        // A route joins a pacing only on the evidence that would start one. Otherwise one stray
        // refusal would put a healthy route in line behind a blocked one.
        self.onset.refused(route, ticket.purpose, now);
        if let Some(route) = self.onset.route_to_pace() {
            let rate = self.onset.pacing_began(now);
            match &mut self.pacing {
                Some(pacing) => pacing.route = pacing.route.common(route),
                None => {
                    let pace = Pace::new(rate, ticket, now);
                    self.pacing = Some(Pacing::new(route, pace, hint, now));
                }
            }
        }
        false
    }

    /// Notes a success. Returns whether the call in front should look again.
    ///
    /// `exhausted_for` gives the wait, if the response says that nothing is left of the limit.
    pub(super) fn succeeded(
        &mut self,
        route: Route,
        ticket: &Ticket,
        exhausted_for: impl FnOnce() -> Option<Duration>,
        now: Instant,
    ) -> bool {
        let Some(pacing) = self.pacing_of(route) else {
            self.onset.succeeded(route, ticket.purpose);
            return false;
        };
        let held_until = pacing.hold.end;
        let verdict = pacing.succeeded(ticket, exhausted_for, now);
        let opens_sooner = pacing.hold.end < held_until
            || verdict != Verdict::KeepPacing
            || pacing.pace.is_recovering();
        self.act_on(verdict, now);
        opens_sooner
    }

    fn pacing_of(&mut self, route: Route) -> Option<&mut Pacing> {
        (self.pacing.as_mut()).filter(|pacing| pacing.route.covers(route))
    }

    fn act_on(&mut self, verdict: Verdict, now: Instant) {
        match (verdict, &mut self.pacing) {
            (Verdict::TryFaster, Some(pacing)) => {
                pacing.trial = Some(Trial::new(pacing.pace.serial()))
            }
            (Verdict::LetGo, Some(pacing)) => {
                let odds = pacing.refusals / pacing.successes.max(1.0);
                self.onset.pacing_failed(odds, now);
                self.pacing = None;
            }
            _ => {}
        }
    }
}

impl Pacing {
    fn new(route: Route, pace: Pace, hint: Duration, now: Instant) -> Self {
        Self {
            route,
            doubt: Doubt::default(),
            pace,
            hold: now..later(now, hint),
            trusted_hint: Some(hint),
            trial: None,
            newcomers: 0,
            last_sent: now,
            refusals: 0.0,
            successes: 0.0,
        }
    }

    fn refused(&mut self, ticket: &Ticket, hint: Duration, now: Instant) -> Verdict {
        self.refusals += 1.0;
        self.trusted_hint = self.trusted_hint.map(|longest| longest.max(hint));
        if ticket.sent < self.hold.end || self.trial.is_some() {
            self.pace.discount(ticket);
            return self.judge_trial(ticket, true, now);
        }
        let was_blocked = self.pace.is_blocked();
        let Some(accepted) = self.pace.refused(ticket, now) else {
            return Verdict::KeepPacing;
        };
        // One refusal only means that the pace was too high. Several in a row mean "stop".
        if was_blocked && self.pace.is_blocked() {
            self.hold_for(hint, now);
        }
        self.doubt.refused(accepted, &self.pace)
    }

    fn succeeded(
        &mut self,
        ticket: &Ticket,
        exhausted_for: impl FnOnce() -> Option<Duration>,
        now: Instant,
    ) -> Verdict {
        self.successes += 1.0;
        self.newcomers = self.newcomers.saturating_sub(1);
        if ticket.serial.is_none() {
            return Verdict::KeepPacing;
        }
        self.doubt.succeeded();
        self.pace.succeeded(ticket);
        if ticket.sent > self.hold.start && ticket.sent + HINT_SLACK < self.hold.end {
            (self.hold, self.trusted_hint) = (now..now, None);
            self.doubt.hint_was_defied();
        } else if now >= self.hold.end
            && let Some(wait) = exhausted_for()
            // Some servers give the time until a bucket is full, far beyond any that they ask for.
            && self.trusted_hint.is_some_and(|longest| HINT_SLACK < wait && wait <= longest)
        {
            self.hold_for(wait, now);
        }
        self.judge_trial(ticket, false, now)
    }

    fn judge_trial(&mut self, ticket: &Ticket, refused: bool, now: Instant) -> Verdict {
        let Some(went_well) = self
            .trial
            .as_mut()
            .and_then(|trial| trial.judge(ticket.serial?, refused))
        else {
            return Verdict::KeepPacing;
        };
        self.trial = None;
        self.pace
            .restart(if went_well { Trial::SPEEDUP } else { 1.0 }, now);
        self.doubt.trial_ended(went_well, &self.pace);
        match went_well {
            true if self.pace.base() >= UNLIMITED => Verdict::LetGo,
            true => Verdict::TryFaster,
            false => Verdict::KeepPacing,
        }
    }

    fn hold_for(&mut self, wait: Duration, now: Instant) {
        if self.trusted_hint.is_some() {
            self.hold = now..later(now, wait);
            self.pace.start_afresh();
        }
    }

    /// Whether a new call may go out of turn, to show if some calls are welcome.
    ///
    /// That is only worth a refusal while calls pile up, which those of a pool of workers do not.
    fn takes_as_probe(&mut self, now: Instant) -> bool {
        self.newcomers = self.newcomers.saturating_add(1);
        // A first short hold is simply waited out.
        let is_brief =
            self.pace.serial() == 0 && now < self.hold.end && now + HINT_SLACK >= self.hold.end;
        // At even gaps, the probes could all fall on one kind of call in traffic that has a rhythm.
        let gap = PROBE_EVERY.mul_f64(0.5 + (f64::from(self.pace.serial()) * GOLDEN_RATIO).fract());
        let probe = self.newcomers >= 2 && now >= self.last_sent + gap && !is_brief;
        if probe {
            self.newcomers = 0;
            self.doubt.probed();
        }
        probe
    }
}

impl Valve for Pacer {
    // Calls that had passed could otherwise pile up at a concurrency limit, and leave it unpaced.
    const TURN_LASTS_UNTIL_SENT: bool = true;

    fn give_up(ask: Ask, since: Instant) -> Instant {
        let time = ask.latest.saturating_duration_since(since);
        match ask.purpose {
            Purpose::First => ask.latest - FIRST_ATTEMPT_ROOM.min(time / 4),
            _ => ask.latest,
        }
    }

    fn opening(&mut self, ask: Ask, is_new: bool, now: Instant) -> Opening {
        let Some(pacing) = &mut self.pacing else {
            return Opening::Bypass;
        };
        let first = ask.purpose == Purpose::First;
        if first && is_new && !ask.last && pacing.takes_as_probe(now) {
            return Opening::Bypass;
        }
        let held = Some(pacing.hold.end).filter(|end| now < *end);
        let speedup = if pacing.trial.is_some() {
            Trial::SPEEDUP
        } else {
            1.0
        };
        let Some(at) = held.or_else(|| pacing.pace.next(speedup, now)) else {
            return Opening::Now;
        };
        if held.unwrap_or(now) < ask.latest {
            self.needed_until = self.needed_until.max(at);
            Opening::At(at)
        } else if first {
            Opening::Bypass
        } else {
            let retry_after = held.map(|end| end.saturating_duration_since(now));
            Opening::Never(Refusal {
                reason: Reason::Paced,
                retry_after,
            })
        }
    }

    fn pass(&mut self, ticket: &mut Ticket, now: Instant) {
        if let Some(pacing) = &mut self.pacing {
            ticket.serial = Some(pacing.pace.send());
            pacing.last_sent = now;
        }
    }
}

impl Entry for Pacer {
    fn new(now: Instant) -> Self {
        Self {
            onset: Onset::new(now),
            pacing: None,
            needed_until: now,
        }
    }

    fn is_expired(&self, now: Instant) -> bool {
        let hold = self.pacing.as_ref().map(|pacing| pacing.hold.end);
        now >= self.needed_until.max(hold.unwrap_or(self.needed_until)) + FORGET_AFTER
    }
}
