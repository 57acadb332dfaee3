use super::assert_near;
use crate::control::history::{History, Pattern};

/// Plays attempts: `.` succeeds, `x` fails, `r` is a retry that fails, `s` may be a stray failure.
/// A space is a pause. Gives the pattern of the last failure.
fn play(script: &str) -> (History, Pattern) {
    let (mut history, mut pattern, mut now) = (History::default(), Pattern::default(), 0.0);
    for step in script.chars() {
        history.advance(0.125);
        now += 0.125;
        let attempt = (step != ' ').then(|| history.on_send(step != 'r', 1.0, now));
        if let Some(attempt) = attempt.filter(|_| step != '.') {
            pattern = history.on_failure(attempt, step == 's', step != 'r', now);
        }
    }
    (history, pattern)
}

#[test]
fn a_run_is_the_failures_since_the_last_success_and_ten_make_a_long_one() {
    let (_, last) = play("xx.xrxrx");
    let counts = [last.run, last.first_attempts_in_run, last.witnesses_in_run];
    assert_eq!(counts, [5, 3, 3]);
    let run = |length| ".".to_owned() + &"x".repeat(length);
    let runs = [run(9), run(10), run(30), run(12).repeat(3)].map(|script| play(&script).0.runs);
    assert_eq!(runs, [0, 1, 1, 3]);
}

#[test]
fn the_share_that_fails_is_known_after_ten_failures_outside_a_run() {
    assert_eq!(play(&"...x".repeat(9)).1.share, 0.0);
    assert_eq!(play(&"...x".repeat(10)).1.share, 0.25);
    assert_eq!(play(&".s.x".repeat(10)).1.share, 0.25);
    assert_eq!(play(&("x".repeat(20) + "...x")).1.share, 0.0);
}

#[test]
fn stray_failures_count_as_accepted_unless_they_make_a_long_run() {
    for (script, rate) in [("....", 8.0), ("...x", 6.0), ("...s", 8.0)] {
        assert_near(play(&script.repeat(200)).0.accepted_rate(), rate);
    }
    assert_eq!(play(&"s".repeat(12)).0.accepted_until(12), 9.0);
}

#[test]
fn failures_depend_on_load_if_many_follow_short_pauses() {
    let depends = |script: &str, times| play(&script.repeat(times)).0.depends_on_load();
    assert!(depends(" . . .x", 15));
    assert!(!depends(" . . .x", 6));
    assert!(!depends("... x", 50));
    assert!(!depends(" ..x x .", 50));
}
