//! What the `metrics` feature records. Without the feature these functions do nothing.

#![cfg_attr(not(feature = "metrics"), allow(unused_variables))]

use std::time::Duration;

#[cfg(feature = "metrics")]
use metrics::{counter, histogram};

use crate::{decide::StopReason, request::Snapshot};

#[inline(always)]
pub(crate) fn call_started(head: &Snapshot) {
    #[cfg(feature = "metrics")]
    counter!("http_retry_calls_total", "origin" => label(head)).increment(1);
}

#[inline(always)]
pub(crate) fn attempt_sent(head: &Snapshot) {
    #[cfg(feature = "metrics")]
    counter!("http_retry_attempts_total", "origin" => label(head)).increment(1);
}

pub(crate) fn waited(head: &Snapshot, cause: &'static str, time: Duration) {
    #[cfg(feature = "metrics")]
    if !time.is_zero() {
        histogram!("http_retry_wait_seconds", "origin" => label(head), "cause" => cause)
            .record(time);
    }
}

pub(crate) fn gave_up(head: &Snapshot, reason: StopReason) {
    #[cfg(feature = "metrics")]
    counter!("http_retry_give_ups_total", "origin" => label(head), "reason" => reason.as_str())
        .increment(1);
}

#[cfg(feature = "metrics")]
fn label(head: &Snapshot) -> &'static str {
    origin_label(&head.origin())
}

/// The label for an origin. A crawler meets origins without end, and a recorder never forgets a
/// label, so once the process has about `MAX_ORIGINS` the others share one.
#[cfg(feature = "metrics")]
pub(super) fn origin_label(origin: &str) -> &'static str {
    use std::sync::OnceLock;

    const MAX_ORIGINS: usize = 128;
    /// How many slots are tried. It bounds the work for an origin that has none.
    const PROBES: usize = 16;
    /// A hash table that is only added to, so that reading it takes no lock.
    static ORIGINS: [OnceLock<Box<str>>; MAX_ORIGINS] = [const { OnceLock::new() }; MAX_ORIGINS];

    let first = crc32fast::hash(origin.as_bytes()) as usize % MAX_ORIGINS;
    (first..first + PROBES)
        .map(|slot| &**ORIGINS[slot % MAX_ORIGINS].get_or_init(|| origin.into()))
        .find(|known| *known == origin)
        .unwrap_or("other")
}
