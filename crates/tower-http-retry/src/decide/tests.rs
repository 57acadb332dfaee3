use std::{sync::Arc, time::Duration};

use super::*;
use crate::{Failure, Verified, settings::Hook};

const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

/// A first attempt that was refused, with all the time in the world.
fn facts() -> Facts {
    Facts {
        finding: Finding::unprocessed(Class::Transient),
        attempts: 1,
        grounds: Grounds::None,
        replayable: true,
        hint_left: Duration::ZERO,
        time_left: Duration::MAX,
        room: secs(1),
        retention_left: Duration::MAX,
    }
}

fn hinted(hint: Duration) -> Facts {
    let mut facts = facts();
    facts.finding.hint = Some(hint);
    facts.hint_left = hint;
    facts
}

fn with_defaults(facts: Facts, dice: f64) -> Decision {
    decide(&facts, &Settings::default(), dice)
}

#[test]
fn only_what_may_pass_is_worth_another_attempt() {
    for (class, expected) in [
        (Class::Transient, Decision::Wait(Duration::ZERO)),
        (Class::RateLimited, Decision::Wait(Duration::ZERO)),
        (Class::InProgress, Decision::Wait(Duration::ZERO)),
        (Class::OutOfQuota, Decision::Stop(StopReason::OutOfQuota)),
        (Class::Permanent, Decision::Stop(StopReason::NotRetryable)),
    ] {
        let finding = Finding::unprocessed(class);
        assert_eq!(with_defaults(Facts { finding, ..facts() }, 0.0), expected);
    }
}

#[test]
fn what_may_have_been_processed_needs_grounds_or_a_verdict() {
    let verifying = Settings {
        verify: Some(Hook(Arc::new(|_| Box::pin(async { Verified::Unknown })))),
        ..Settings::default()
    };
    for (grounds, invited, is_safe) in [
        (Grounds::Idempotent, false, true),
        (Grounds::Deduplicated, false, true),
        (Grounds::None, true, true),
        (Grounds::None, false, false),
        (Grounds::Forbidden, true, false),
    ] {
        let finding = Finding {
            invited,
            ..Finding::perhaps_processed(Class::Transient)
        };
        let facts = Facts {
            finding,
            grounds,
            ..facts()
        };
        let (plain, verified) = match is_safe {
            true => (
                Decision::Wait(Duration::ZERO),
                Decision::Wait(Duration::ZERO),
            ),
            false => (Decision::Stop(StopReason::NotRepeatable), Decision::Verify),
        };
        assert_eq!(with_defaults(facts, 0.0), plain);
        assert_eq!(decide(&facts, &verifying, 0.0), verified);
    }
    let unprocessed = Facts {
        grounds: Grounds::Forbidden,
        ..facts()
    };
    assert_eq!(
        with_defaults(unprocessed, 0.0),
        Decision::Wait(Duration::ZERO)
    );
}

#[test]
fn attempts_and_bodies_run_out() {
    let stop = |facts| with_defaults(facts, 0.5);
    assert_eq!(
        stop(Facts {
            attempts: 3,
            ..facts()
        }),
        Decision::Wait(secs(1))
    );
    assert_eq!(
        stop(Facts {
            attempts: 4,
            ..facts()
        }),
        Decision::Stop(StopReason::MaxAttempts)
    );
    assert_eq!(
        stop(Facts {
            replayable: false,
            ..facts()
        }),
        Decision::Stop(StopReason::NotReplayable)
    );
}

#[test]
fn the_ceiling_doubles_up_to_the_cap_and_never_wraps() {
    let ceilings = [1, 2, 3, 4, 5, 33, 65, 1100, u32::MAX].map(|n| Backoff::default().range(n).1);
    assert_eq!(ceilings[..3], [secs(1) / 2, secs(1), secs(2)]);
    assert_eq!(ceilings[3..], [secs(4); 6]);
    assert_eq!(Backoff::fixed(secs(3)).range(9), (secs(3), secs(3)));
    assert_eq!(
        Backoff::exponential(secs(9), secs(2)).range(1),
        (secs(0), secs(2))
    );
    assert_eq!(
        Backoff::exponential(Duration::MAX, Duration::MAX)
            .range(200)
            .1,
        Duration::MAX
    );
}

#[test]
fn jitter_on_a_hint_only_adds_and_at_most_a_fifth() {
    assert_eq!(
        with_defaults(hinted(secs(10)), 0.0),
        Decision::Wait(secs(10))
    );
    assert_eq!(
        with_defaults(hinted(secs(10)), 0.5),
        Decision::Wait(secs(11))
    );
    assert_eq!(
        with_defaults(hinted(secs(10)), 1.0),
        Decision::Wait(secs(12))
    );
}

#[test]
fn jitter_leaves_most_of_the_spare_time_and_a_hint_is_never_shortened() {
    let within = |time_left| {
        with_defaults(
            Facts {
                time_left,
                ..hinted(secs(10))
            },
            1.0,
        )
    };
    assert_eq!(within(secs(15)), Decision::Wait(secs(11)));
    assert_eq!(within(secs(11)), Decision::Wait(secs(10)));
    assert_eq!(
        within(secs(21) / 2),
        Decision::Stop(StopReason::WaitTooLong)
    );
    assert_eq!(
        with_defaults(hinted(Duration::MAX), 0.0),
        Decision::Stop(StopReason::WaitTooLong)
    );
}

#[test]
fn after_a_slow_failure_only_a_harmless_request_takes_its_chance() {
    let after = |grounds, hint, time_left| {
        with_defaults(
            Facts {
                grounds,
                time_left,
                room: secs(61),
                ..hinted(hint)
            },
            0.0,
        )
    };
    let too_long = Decision::Stop(StopReason::WaitTooLong);
    assert_eq!(
        after(Grounds::Idempotent, secs(30), secs(60)),
        Decision::Wait(secs(30))
    );
    assert_eq!(after(Grounds::Idempotent, secs(31), secs(60)), too_long);
    assert_eq!(
        after(Grounds::Idempotent, secs(0), LEAST_ROOM / 2),
        too_long
    );
    assert_eq!(after(Grounds::Deduplicated, secs(0), secs(60)), too_long);
}

#[test]
fn max_retry_after_bounds_hints_and_not_backoff() {
    let settings = Settings {
        max_retry_after: secs(5),
        ..Settings::default()
    };
    assert_eq!(
        decide(&hinted(secs(5)), &settings, 0.0),
        Decision::Wait(secs(5))
    );
    assert_eq!(
        decide(&hinted(secs(6)), &settings, 0.0),
        Decision::Stop(StopReason::WaitTooLong)
    );
}

#[test]
fn a_wait_ends_while_the_upstream_still_knows_the_key() {
    let keeping = |retention_left| {
        with_defaults(
            Facts {
                retention_left,
                ..hinted(secs(10))
            },
            0.5,
        )
    };
    assert_eq!(keeping(secs(11)), Decision::Wait(secs(21) / 2));
    assert_eq!(keeping(secs(10)), Decision::Stop(StopReason::KeyExpired));
}

#[test]
fn the_stop_reason_outranks_the_last_attempt_in_saying_what_to_do_next() {
    for (reason, expected) in [
        (StopReason::OutOfQuota, Failure::OutOfQuota),
        (StopReason::NotSendable, Failure::Permanent),
        (StopReason::MaxAttempts, Failure::Transient),
    ] {
        let last = (None, Finding::unprocessed(Class::Transient));
        assert_eq!(failure(reason, last, false, Grounds::None), Some(expected));
    }
}

#[test]
fn an_origin_has_neither_path_nor_query() {
    assert!(Origin::parse("https://api.test/").is_some());
    assert!(Origin::parse("https://api.test/v1").is_none());
    assert!(Origin::parse("https://api.test/?v=1").is_none());
}
