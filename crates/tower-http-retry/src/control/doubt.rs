//! Telling when pacing does not lessen the refusals.
//!
//! A limit refuses only once the pace has climbed above it. Refusals that keep coming early are
//! random, or meant for some of the calls only, and pacing then just delays the rest.

use super::pace::Pace;

/// A refusal is early if it comes within this many times the pace's plateau.
const EARLY: f64 = 1.2;
/// About this many early refusals call for a verdict.
const ENOUGH: f64 = 4.0;
/// Refusals are dense if fewer attempts than this are accepted for each.
const DENSE: f64 = 5.0;
/// This many probes show that calls are piling up, so that a verdict is urgent.
const PILING_UP: u32 = 3;
/// After this many they have piled up for seconds, and two early refusals have to do.
const PILED_UP: u32 = 15;
const ENOUGH_WHEN_PILED_UP: f64 = 1.5;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    KeepPacing,
    /// The refusals are too sparse to tell. Going faster will show whether they multiply.
    TryFaster,
    LetGo,
}

#[derive(Debug, Default)]
pub(super) struct Doubt {
    level: f64,
    /// Each trial that fails puts off the next, since it costs others under the same limit too.
    failed_trials: f64,
    /// The pace that the last trial started from, if it failed.
    failed_from: f64,
    /// What has come since the level was last zero.
    probes: u32,
    refusals: f64,
    accepted: f64,
    /// Whether anything has succeeded since the last refusal.
    succeeded: bool,
}

impl Doubt {
    pub(super) fn trial_ended(&mut self, went_well: bool, pace: &Pace) {
        self.failed_from = if went_well { 0.0 } else { pace.base() };
        self.failed_trials = (self.failed_trials + f64::from(!went_well)).min(3.0);
        self.reset();
    }

    fn reset(&mut self) {
        *self = Self {
            failed_trials: self.failed_trials,
            failed_from: self.failed_from,
            ..Self::default()
        };
    }

    pub(super) fn probed(&mut self) {
        self.probes = self.probes.saturating_add(1);
    }

    pub(super) fn succeeded(&mut self) {
        self.succeeded = true;
    }

    /// A call has succeeded at a time when others were told to wait.
    pub(super) fn hint_was_defied(&mut self) {
        self.level += ENOUGH / 2.0;
    }

    /// Weighs a refusal that came after `accepted` attempts.
    pub(super) fn refused(&mut self, accepted: u32, pace: &Pace) -> Verdict {
        // While every call is refused, pacing harms nobody.
        if !std::mem::take(&mut self.succeeded) {
            return Verdict::KeepPacing;
        }
        self.refusals += 1.0;
        self.accepted += f64::from(accepted);
        self.level += 1.0 - f64::from(accepted) / (EARLY * pace.plateau());
        if self.level <= 0.0 {
            self.reset();
        }
        let enough = match self.probes {
            PILED_UP.. => ENOUGH_WHEN_PILED_UP,
            _ => ENOUGH,
        };
        if self.level < enough {
            Verdict::KeepPacing
        } else if self.accepted >= DENSE * self.refusals {
            // A trial can fail by chance. One that only returns to an earlier pace is not put off.
            let due = self.level >= ENOUGH * (1.0 + 2.0 * self.failed_trials)
                || pace.base() * Trial::SPEEDUP < self.failed_from;
            if due {
                Verdict::TryFaster
            } else {
                Verdict::KeepPacing
            }
        } else if self.probes >= PILING_UP || self.level >= 3.0 * ENOUGH {
            Verdict::LetGo
        } else {
            Verdict::KeepPacing
        }
    }
}

/// A short run at several times the pace. A limit refuses most of it, and chance only a little.
#[derive(Debug)]
pub(super) struct Trial {
    /// The serial of the last attempt before it.
    start: u32,
    refusals: u32,
}

impl Trial {
    pub(super) const SPEEDUP: f64 = 4.0;
    const LENGTH: u32 = 24;
    const MAX_REFUSALS: u32 = 8;

    pub(super) fn new(start: u32) -> Self {
        Self { start, refusals: 0 }
    }

    /// Takes an attempt's outcome. Once the trial is over, says whether it went well.
    pub(super) fn judge(&mut self, serial: u32, refused: bool) -> Option<bool> {
        // An attempt from before the trial has a serial that wraps to a negative number here.
        let number = u32::try_from(serial.wrapping_sub(self.start).cast_signed()).ok()?;
        self.refusals += u32::from(refused);
        if self.refusals >= Self::MAX_REFUSALS {
            return Some(false);
        }
        (number >= Self::LENGTH).then_some(true)
    }
}
