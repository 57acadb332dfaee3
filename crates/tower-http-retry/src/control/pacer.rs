//! The pacer of one account: one call's rate limit is news for its siblings.
//!
//! It watches for the [`Onset`] of a limit. Then it holds the calls for the server's hint, and
//! lets them through at a [`Pace`]. It lets go when in enough [`Doubt`] that this does any good.

use std::{ops::Range, time::Duration};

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
    /// What the refused calls have in common.
    route: Route,
    onset: Onset,
    pacing: Option<Pacing>,
    needed_until: Instant,
}

#[derive(Debug)]
struct Pacing {
    pace: Pace,
    hold: Range<Instant>,
    /// The longest hint so far, or `None` once a hint has proved not to hold for every call.
    trusted_hint: Option<Duration>,
    doubt: Doubt,
    trial: Option<Trial>,
    /// New calls beyond those that merely took the place of one that ended.
    newcomers: u32,
    last_sent: Instant,
}

impl Pacer {
    /// Whether calls to `route` are being paced.
    pub(super) fn covers(&self, route: Route) -> bool {
        self.pacing.is_some() && self.route.covers(route)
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
        let unrelated = self.onset.is_calm() && self.pacing.is_none();
        self.route = if unrelated {
            route
        } else {
            self.route.common(route)
        };
        // Without the cap, stray refusals with long hints could fill the table for days.
        self.needed_until = self.needed_until.max(now + hint.min(LONGEST_WATCH));
        self.onset.refused(ticket.purpose, now);
        if let Some(pacing) = &mut self.pacing {
            let verdict = pacing.refused(ticket, hint, now);
            self.act_on(verdict, now);
            return true;
        }
        if self.onset.calls_for_pacing() {
            let pace = Pace::new(self.onset.pacing_began(now), ticket, now);
            self.pacing = Some(Pacing::new(pace, hint, now));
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
        if !self.route.covers(route) {
            return false;
        }
        self.onset.succeeded(ticket.purpose);
        let Some(pacing) = &mut self.pacing else {
            return false;
        };
        let held_until = pacing.hold.end;
        let verdict = pacing.succeeded(ticket, exhausted_for, now);
        let opens_sooner = pacing.hold.end < held_until || verdict != Verdict::KeepPacing;
        self.act_on(verdict, now);
        opens_sooner
    }

    fn act_on(&mut self, verdict: Verdict, now: Instant) {
        match (verdict, &mut self.pacing) {
            (Verdict::TryFaster, Some(pacing)) => {
                pacing.trial = Some(Trial::new(pacing.pace.serial()))
            }
            (Verdict::LetGo, _) => {
                self.pacing = None;
                self.onset.pacing_failed(now);
            }
            _ => {}
        }
    }
}

impl Pacing {
    fn new(pace: Pace, hint: Duration, now: Instant) -> Self {
        Self {
            doubt: Doubt::default(),
            pace,
            hold: now..later(now, hint),
            trusted_hint: Some(hint),
            trial: None,
            newcomers: 0,
            last_sent: now,
        }
    }

    fn refused(&mut self, ticket: &Ticket, hint: Duration, now: Instant) -> Verdict {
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
        self.doubt.refused(accepted, self.pace.plateau())
    }

    fn succeeded(
        &mut self,
        ticket: &Ticket,
        exhausted_for: impl FnOnce() -> Option<Duration>,
        now: Instant,
    ) -> Verdict {
        self.newcomers = self.newcomers.saturating_sub(1);
        if ticket.serial.is_none() {
            return Verdict::KeepPacing;
        }
        self.doubt.succeeded();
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
        self.doubt.trial_ended(went_well);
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
        let probe = self.newcomers >= 2 && now >= self.last_sent + PROBE_EVERY && !is_brief;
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
            route: Route::default(),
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
