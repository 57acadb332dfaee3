//! The layer meets the targets of the scenarios.

use bench::sim::{
    Client, Measure, Scenario,
    scenarios::{self, Knob, Scale},
};

/// Jitter is the only chance in a run, and costs at most a few calls their four attempts.
const LUCK: f64 = 0.2;

#[track_caller]
fn assert_met(mut scenario: Scenario) {
    for target in &mut scenario.targets {
        if matches!(target.measure, Measure::Success(_)) && target.bound < 100.0 {
            target.bound -= LUCK;
        }
    }
    let run = scenario.run(Client::Layer);
    assert!(
        scenario.is_met_by(&run),
        "{}: {scenario:?}",
        scenario.figures(&run)
    );
}

macro_rules! stated {
    ($($name:ident)*) => {$(
        #[test]
        fn $name() {
            assert_met(scenarios::$name(Scale::STATED));
        }
    )*};
}

stated! {
    flaky blip dead overload bucket bucket_without_hint window random
    bystander_route bystander_tenant bystander_url slow_tail
    all_at_once slow_answers lowered_limit steady_excess storm storm_batch
}

#[test]
fn the_baselines_are_as_bad_as_claimed() {
    for make in [scenarios::blip, scenarios::bucket] {
        let scenario = make(Scale::STATED);
        for client in [Client::Backoff, Client::Budget, Client::Tower] {
            assert!(!scenario.is_met_by(&scenario.run(client)), "{client:?}");
        }
    }
}

#[test]
fn waiting_retries_do_not_overload_a_server_again_after_a_short_stall() {
    assert_met(scenarios::overload(Scale::STATED.with(Knob::Length, 0.4)));
}

#[test]
fn a_blip_three_times_as_long_is_ridden_out() {
    assert_met(scenarios::blip(Scale::STATED.with(Knob::Length, 3.0)));
}

#[test]
fn a_hint_that_is_longer_than_need_be_does_not_end_the_pacing() {
    assert_met(scenarios::steady_excess(
        Scale::STATED.with(Knob::Length, 3.0),
    ));
}

#[test]
fn sleeping_retries_get_their_share_of_a_small_window() {
    assert_met(scenarios::window(Scale::STATED.with(Knob::Limit, 0.5)));
}

#[test]
fn a_batch_that_outlasts_the_longest_hold_still_succeeds() {
    let mut scenario = scenarios::slow_answers(Scale::STATED.with(Knob::Limit, 1.0 / 3.0));
    scenario
        .targets
        .retain(|target| target.measure != Measure::Refusals);
    assert_met(scenario);
}

#[test]
fn dense_random_refusals_are_not_paced_for_long() {
    assert_met(scenarios::random(Scale::STATED.with(Knob::Share, 3.0)));
}

#[test]
fn bystanders_on_one_url_are_found_though_few() {
    for make in [
        scenarios::bystander_url_with_short_hint,
        scenarios::bystander_url_without_hint,
    ] {
        assert_met(make(Scale::STATED.with(Knob::Share, 0.5)));
    }
}

#[test]
fn a_distant_server_is_soon_at_full_rate_after_refusing_everything() {
    let mut scenario = scenarios::storm(
        (Scale::STATED.with(Knob::Share, 0.0))
            .with(Knob::Rate, 0.1)
            .with(Knob::Length, 3.0)
            .with(Knob::RoundTrip, 10.0),
    );
    // The storm ends at 30 s, with 600 calls waiting.
    scenario.targets[1].measure = Measure::Latency(100.0, 55.0..f64::INFINITY);
    assert_met(scenario);
}
