//! The fourth stage: go on or stop, and how long to wait. No I/O, no clock and no dice in here.

mod backoff;
mod failure;
mod grounds;
#[cfg(test)]
mod tests;

use std::time::Duration;

pub use backoff::Backoff;
pub(crate) use failure::failure;
pub use grounds::Repeatable;
pub(crate) use grounds::{Declarations, Grounds, Origin, key, key_retention, port};

use crate::{
    StopReason,
    classify::{Class, Finding},
    settings::Settings,
};

/// Jitter on a hint adds at most the hint divided by this.
const HINT_JITTER_DIVISOR: u32 = 5;
/// Jitter takes at most the spare time divided by this. The attempt may well need the rest: a
/// refusal is quick, and says little of how long the work takes.
const SPARE_TIME_DIVISOR: u32 = 4;
/// The least time that an attempt is expected to need.
pub(crate) const LEAST_ROOM: Duration = Duration::from_millis(10);

/// What is known after a failed attempt. Durations count from now.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Facts {
    pub(crate) finding: Finding,
    pub(crate) attempts: u32,
    pub(crate) grounds: Grounds,
    pub(crate) replayable: bool,
    /// What is left of the longest wait that the server has asked for.
    pub(crate) hint_left: Duration,
    pub(crate) time_left: Duration,
    /// The time that an attempt is expected to need.
    pub(crate) room: Duration,
    /// What is left of the time for which the upstream keeps the key.
    pub(crate) retention_left: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Decision {
    Stop(StopReason),
    /// Ask the upstream what became of the request.
    Verify,
    Wait(Duration),
}

/// `dice` is uniform in `0.0..1.0`.
pub(crate) fn decide(facts: &Facts, settings: &Settings, dice: f64) -> Decision {
    let finding = facts.finding;
    if finding.class == Class::OutOfQuota {
        return Decision::Stop(StopReason::OutOfQuota);
    }
    let safe = match facts.grounds {
        Grounds::Idempotent | Grounds::Deduplicated => true,
        Grounds::None => !finding.processed || finding.invited,
        Grounds::Forbidden => !finding.processed,
    };
    // The answer is worth having even when no attempt will follow.
    if !safe && settings.verify.is_some() {
        return Decision::Verify;
    }
    if !is_worth_retrying(finding.class) {
        return Decision::Stop(StopReason::NotRetryable);
    }
    if !safe {
        return Decision::Stop(StopReason::NotRepeatable);
    }
    if facts.attempts >= settings.max_attempts {
        return Decision::Stop(StopReason::MaxAttempts);
    }
    if !facts.replayable {
        return Decision::Stop(StopReason::NotReplayable);
    }
    match wait(facts, settings, dice) {
        Ok(wait) => Decision::Wait(wait),
        Err(reason) => Decision::Stop(reason),
    }
}

pub(crate) fn is_worth_retrying(class: Class) -> bool {
    matches!(
        class,
        Class::Transient | Class::RateLimited | Class::InProgress
    )
}

/// The server's wait and a fixed backoff must fit as they are. Jitter is ours, so it is drawn from
/// what fits.
fn wait(facts: &Facts, settings: &Settings, dice: f64) -> Result<Duration, StopReason> {
    let (shortest, longest) = settings.backoff.range(facts.attempts);
    let least = shortest.max(facts.hint_left);
    let is_allowed = facts
        .finding
        .hint
        .is_none_or(|hint| hint <= settings.max_retry_after);
    // A write that is cut off has an unknown outcome. A harmless request has little to lose, so one
    // slow failure does not cost it its retry.
    let room = match facts.grounds {
        Grounds::Idempotent if facts.attempts == 1 => {
            facts.room.min(facts.time_left / 2).max(LEAST_ROOM)
        }
        _ => facts.room,
    };
    let spare = facts.time_left.checked_sub(least.saturating_add(room));
    let spare = spare
        .filter(|_| is_allowed && least < Duration::MAX)
        .ok_or(StopReason::WaitTooLong)?;
    if least >= facts.retention_left {
        return Err(StopReason::KeyExpired);
    }

    let most = (least + spare / SPARE_TIME_DIVISOR).min(facts.retention_left);
    let draw = |low: Duration, high: Duration| {
        let span = high.min(most).saturating_sub(low);
        low + Duration::try_from_secs_f64(span.as_secs_f64() * dice)
            .map_or(span, |part| part.min(span))
    };
    let hint = facts.hint_left;
    let hinted = draw(hint, hint.saturating_add(hint / HINT_JITTER_DIVISOR));
    Ok(hinted.max(draw(shortest, longest)))
}
