use super::assert_near;
use crate::control::hedge::Latencies;

const ORIGIN: u64 = 0x1234_5678_9abc_def0;

#[test]
fn the_first_threshold_is_the_slowest_of_twenty_answers_from_the_origin() {
    let latencies = Latencies::new();
    for took in (1..=20).rev() {
        assert_eq!(latencies.threshold(ORIGIN), None);
        latencies.record(ORIGIN, took.into());
    }
    assert!((20.0001..20.01).contains(&latencies.threshold(ORIGIN).unwrap()));
    assert_eq!(latencies.threshold(ORIGIN ^ 1 << 63), None, "the same slot");
}

#[test]
fn one_attempt_in_twenty_is_slow() {
    let (latencies, mut slow) = (Latencies::new(), 0.0);
    for took in (0..20_000).map(|n| f64::from(n * 37 % 101)) {
        slow += f64::from(latencies.threshold(ORIGIN).is_some_and(|at| took > at));
        latencies.record(ORIGIN, took);
    }
    assert_near(slow, 1000.0);
}
