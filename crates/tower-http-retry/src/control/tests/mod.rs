//! The rules of `docs/outages.md`, on the state machines that keep them.

mod backlog;
mod breaker;
mod budget;
mod hedge;
mod history;
mod line;
mod pace;
mod table;

/// Within 2%, since the rules give round numbers.
#[track_caller]
fn assert_near(found: f64, expected: f64) {
    let is_near = (found - expected).abs() <= 0.02 * expected;
    assert!(is_near, "{found} is not near {expected}");
}
