use super::assert_near;
use crate::control::{
    history::{History, SendReason::*, SentAttempt},
    pace::{Loss, Pace},
    search::{NoiseDetector, Search},
    window::Window,
};

fn loss(attempt: SentAttempt, at: f64, run: usize, hint: f64) -> Loss {
    Loss {
        attempt,
        at,
        run,
        hint,
    }
}

/// A pace that always has calls waiting. No success is reported, so its window never applies.
struct Paced {
    pace: Pace,
    history: History,
    now: f64,
}

impl Paced {
    /// Starts at a failure, after 10 s in which 50 attempts a second were accepted.
    fn new(start: fn(Loss, &History, f64) -> Pace, run: usize, hint: f64) -> Self {
        let (mut history, now) = (History::default(), 10.0);
        let attempts = (1..=500).map(|n| {
            history.advance(0.02);
            history.on_send(true, 1.0, f64::from(n) * 0.02)
        });
        let attempt = attempts.last().unwrap();
        let pace = start(loss(attempt, now, run, hint), &history, now);
        Self { pace, history, now }
    }

    /// Lets time pass, and gives the rate.
    fn wait(&mut self, time: f64) -> f64 {
        self.now += time;
        self.history.advance(time);
        self.pace.advance(time, 0.01, &self.history, self.now);
        self.pace.rate()
    }

    fn send(&mut self, is_first: bool) -> SentAttempt {
        while let wait @ 1e-6.. = self.pace.wait(0.0, self.now) {
            self.wait(wait);
        }
        let mut attempt = self.history.on_send(is_first, 1.0, self.now);
        self.pace.on_send(&mut attempt, false);
        attempt
    }

    fn fail(&mut self, attempt: SentAttempt) {
        let run = self.history.on_failure(attempt, false, true, self.now).run;
        let loss = loss(attempt, self.now, run, 0.0);
        self.pace.on_failure(loss, &self.history);
    }
}

#[test]
fn a_hint_of_over_a_second_to_two_calls_holds_all_for_up_to_a_minute() {
    for (run, hint, held) in [(1, 5.0, 0.0), (2, 1.0, 0.0), (2, 5.0, 5.0), (2, 99.0, 60.0)] {
        assert_near(Paced::new(Pace::new, run, hint).send(true).at, 10.02 + held);
    }
}

#[test]
fn an_attempt_that_cannot_wait_does_not_end_a_hold() {
    let mut paced = Paced::new(Pace::new, 2, 30.0);
    let mut attempt = paced.history.on_send(true, 1.0, 13.0);
    paced.pace.on_send(&mut attempt, true);
    assert_near(paced.send(true).at, 40.02);
}

#[test]
fn probes_slow_down_to_one_in_two_and_a_half_seconds() {
    let mut paced = Paced::new(Pace::new, 10, 0.0);
    for _ in 0..40 {
        let probe = paced.send(true);
        paced.fail(probe);
        let pause = ((probe.at - 10.0) / 5.0).min(2.5);
        assert_near(paced.pace.resumes - probe.at, pause);
    }
    assert!(paced.now > 30.0 && paced.pace.is_searching());
}

#[test]
fn a_search_doubles_the_rate_three_times_a_second_for_a_minute() {
    let mut paced = Paced::new(Pace::searching, 1, 0.0);
    for rate in [100.0, 200.0, 400.0] {
        assert_near(paced.wait(0.3), rate);
    }
    paced.pace.advance(0.3, 0.0, &paced.history, 11.2);
    assert_near(paced.pace.rate(), 400.0);
    assert!(!paced.pace.is_needless(69.0) && paced.pace.is_needless(71.0));
}

#[test]
fn a_failure_cuts_the_rate_once_to_just_under_what_was_accepted() {
    for (is_first, rate) in [(true, 48.0), (false, 0.8 * 48.0)] {
        let mut paced = Paced::new(Pace::new, 1, 0.0);
        (0..50).for_each(|_| _ = paced.send(true));
        for attempt in [paced.send(is_first), paced.send(true), paced.send(true)] {
            paced.fail(attempt);
            assert_near(paced.pace.rate(), rate);
        }
    }
}

#[test]
fn two_turns_are_left_out_after_a_retry_fails() {
    for (is_first, turns) in [(true, 0.0), (false, 2.0)] {
        let mut paced = Paced::new(Pace::new, 1, 0.0);
        (0..50).for_each(|_| _ = paced.send(true));
        let attempt = paced.send(is_first);
        paced.fail(attempt);
        assert_near((paced.pace.resumes - paced.now) * paced.pace.rate(), turns);
    }
}

#[test]
fn a_search_outlasts_a_long_hint_to_two_calls() {
    let mut paced = Paced::new(Pace::searching, 1, 0.0);
    (0..50).for_each(|_| _ = paced.send(true));
    let attempt = paced.send(true);
    let (history, now) = (&paced.history, paced.now);
    paced.pace.on_failure(loss(attempt, now, 2, 59.0), history);
    assert!(paced.pace.is_searching());
    assert!(!paced.pace.is_needless(now + 118.0) && paced.pace.is_needless(now + 120.0));
}

#[test]
fn a_cut_is_regained_quickly_then_slowly_and_then_passed_ever_faster() {
    let mut paced = Paced::new(Pace::new, 1, 0.0);
    let gains = [(); 6].map(|()| {
        let before = paced.pace.rate();
        (0..30).for_each(|_| _ = paced.send(true));
        paced.pace.rate() - before
    });
    assert!(
        gains[0] > 2.0 * gains[1] && gains[2..].is_sorted(),
        "{gains:?}"
    );
    assert_near(gains[0] + gains[1], 0.07 * 50.0);
}

#[test]
fn a_search_finds_a_limit_when_failures_outnumber_chance() {
    let failures = |mut search: Search, from, between| {
        (1..100).find(|&n| search.finds_limit(from + f64::from(n) * between))
    };
    assert_eq!(failures(Search::new(50.0, 0.0), 50.0, 0.0), Some(6));
    assert_eq!(failures(Search::new(50.0, 0.0), 1050.0, 0.0), Some(14));
    assert_eq!(failures(Search::new(50.0, 0.0), 50.0, 1.0), Some(11));
    assert_eq!(failures(Search::new(50.0, 0.0), 50.0, 2.0), None);

    // One attempt in 30 fails under the pace. Every other cut is early.
    let mut noise = NoiseDetector::default();
    let cuts = (1..=170).map(|n| (n, f64::from(n)));
    let searches = cuts
        .filter_map(|(n, cuts)| Some((n / 2, noise.on_cut(n % 2 == 0, 30.0 * cuts, cuts, 0.0)?)));
    let [first, second, third] = searches.collect::<Vec<_>>().try_into().unwrap();
    assert_eq!([first.0, second.0, third.0], [12, 12 + 24, 12 + 24 + 48]);
    assert_eq!(failures(first.1, 720.0, 12.0), None);
    assert!(failures(second.1, 2160.0, 6.0).is_some());
}

#[test]
fn a_window_applies_while_only_attempts_that_need_a_new_slot_fail() {
    let mut window = Window::new(20.0);
    assert_eq!(window.size(0.0, 0.0), None);
    window.on_success(true, true);
    let reasons = [20.0, 20.0, 21.0].map(|in_flight| window.on_send(in_flight, false));
    assert_eq!(reasons, [Replacement, Ordinary, NewSlot]);

    (0..9).for_each(|_| window.cut(23.0, NewSlot, 0.0));
    assert_eq!(window.size(0.0, 0.0), Some(20.0));
    assert_eq!(window.size(1.0, 0.0), Some(22.0));
    assert_eq!(window.on_send(21.0, true), Urgent);
    assert_eq!(window.size(0.0, 0.0), Some(21.0));
    window.take_back(20.0);
    assert_eq!(window.size(0.0, 0.0), Some(20.0));

    for size in [Some(21.0), Some(21.0), None] {
        window.cut(23.0, Replacement, 0.5);
        assert_eq!(window.size(0.0, 0.0), size);
    }
}
