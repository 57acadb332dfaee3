use std::time::Duration;

use crate::control::{Denial, breaker::Breaker};

#[test]
fn a_long_outage_lets_one_call_a_second_through_until_another_answer() {
    let mut breaker = Breaker::default();
    breaker.on_failure(true, 5.0);
    breaker.on_failure(true, 15.0);
    let passes = [24.0, 24.5, 25.0, 25.9, 26.0, 26.1].map(|now| breaker.check(20.0, now).is_ok());
    assert_eq!(passes, [true, true, true, false, true, false]);
    breaker.on_failure(false, 26.2);
    assert_eq!(breaker.check(20.0, 26.3), Ok(()));
}

#[test]
fn a_spent_quota_is_probed_every_five_seconds_until_its_hint_or_a_new_success() {
    let mut breaker = Breaker::default();
    breaker.on_out_of_quota(Some(8.0), 10.0);
    let retry_after = Some(Duration::from_secs(4));
    let denied = Err(Denial::OutOfQuota { retry_after });
    assert_eq!(breaker.check(20.0, 14.0), denied);
    let passes = [15.0, 17.9, 18.0].map(|now| breaker.check(20.0, now).is_ok());
    assert_eq!(passes, [true, false, true]);

    breaker.on_out_of_quota(None, 30.0);
    for is_news in [false, true] {
        breaker.on_success(is_news);
        assert_eq!(breaker.check(20.0, 31.0).is_ok(), is_news);
    }
}
