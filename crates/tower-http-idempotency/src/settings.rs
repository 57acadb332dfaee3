//! The layer's settings. `IdempotencyLayer` documents each one.

use std::time::Duration;

use http::HeaderName;

const MIB: usize = 1 << 20;

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub(crate) header_name: HeaderName,
    pub(crate) require_key: bool,
    pub(crate) rerun_unknown: bool,
    pub(crate) retention: Duration,
    pub(crate) lease: Duration,
    pub(crate) max_lease: Duration,
    pub(crate) max_request_bytes: usize,
    pub(crate) max_response_bytes: usize,
    pub(crate) body_timeout: Duration,
    pub(crate) store_timeout: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            header_name: HeaderName::from_static("idempotency-key"),
            require_key: false,
            rerun_unknown: false,
            retention: Duration::from_hours(24),
            lease: Duration::from_secs(30),
            max_lease: Duration::from_hours(1),
            max_request_bytes: MIB,
            max_response_bytes: MIB,
            body_timeout: Duration::from_secs(30),
            store_timeout: Duration::from_secs(5),
        }
    }
}

/// Checks a duration once, so that no clock arithmetic here or in a store can overflow.
#[track_caller]
pub(crate) fn checked(name: &str, duration: Duration) -> Duration {
    const TEN_YEARS: Duration = Duration::from_hours(24 * 3650);
    // Stores count in milliseconds, and would round anything shorter to "already over".
    assert!(
        duration >= Duration::from_millis(1),
        "`{name}` must be at least 1 ms, not {duration:?}"
    );
    duration.min(TEN_YEARS)
}
