use crate::control::backlog::Backlog;

/// Adds so many waiting calls, and says how often the backlog grew by more than chance.
fn add(backlog: &mut Backlog, calls: usize, now: f64) -> usize {
    let has_grown = |_: &_| backlog.on_call(true, 0.0, now);
    (0..calls).filter(has_grown).count()
}

#[test]
fn growth_is_what_passes_chance_and_counts_the_calls_that_were_given_up() {
    for (ended, was_served, room) in [(0, true, 20), (10, true, 30), (10, false, 20)] {
        let mut backlog = Backlog::new(0.0);
        assert!(!(0..100).any(|_| backlog.on_call(false, 0.0, 0.0)));
        (0..ended).for_each(|_| backlog.on_end(was_served, 0.0));
        assert_eq!([room, 1].map(|calls| add(&mut backlog, calls, 0.0)), [0, 1]);
    }
}

#[test]
fn a_backlog_is_steady_after_two_seconds_or_longer_after_long_growth() {
    for (growth, settled) in [(0, 2.0), (20, 26.0)] {
        let mut backlog = Backlog::new(0.0);
        (0..=growth).for_each(|now| _ = add(&mut backlog, 100, now.into()));
        for (now, is_steady) in [(settled - 0.1, false), (settled + 0.1, true)] {
            backlog.on_end(true, now);
            add(&mut backlog, 1, now);
            assert_eq!(backlog.is_steady(now), is_steady, "{now}");
        }
    }
}

#[test]
fn shedding_stops_after_twenty_seconds_until_the_backlog_grows_again() {
    let mut backlog = Backlog::new(0.0);
    // The first jump counts for six seconds.
    let steps = [(30.0, 100), (32.0, 100), (51.0, 1), (53.0, 1), (54.0, 100)];
    let sheds = steps.map(|(now, calls)| {
        add(&mut backlog, calls, now);
        backlog.sheds(8.0, now)
    });
    assert_eq!(sheds, [false, true, true, false, true]);
}

#[test]
fn growth_is_forgotten_after_a_minute_without_calls() {
    let mut backlog = Backlog::new(0.0);
    let sheds = [(30.0, 100), (32.0, 100), (100.0, 100)].map(|(now, calls)| {
        add(&mut backlog, calls, now);
        backlog.sheds(8.0, now)
    });
    assert_eq!(sheds, [false, true, false]);
}

#[test]
fn a_backlog_that_has_drained_does_not_hide_the_next() {
    for (ended, now, grows) in [(90, 13.0, true), (90, 11.0, false), (60, 13.0, false)] {
        let mut backlog = Backlog::new(0.0);
        (0..100).for_each(|_| _ = backlog.on_call(false, 0.0, 0.0));
        (0..ended).for_each(|call| backlog.on_end(call > 0, 10.0));
        backlog.forget_if_drained(now);
        assert_eq!(add(&mut backlog, 30, now) > 0, grows, "{ended} {now}");
    }
}
