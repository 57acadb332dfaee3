//! Counts and logs what the layer does. Every label is from a fixed set.

use http::StatusCode;
use tracing::{debug, info, warn};

use crate::store::StoreError;

macro_rules! count {
    ($($counter:tt)*) => {
        #[cfg(feature = "metrics")]
        metrics::counter!($($counter)*).increment(1)
    };
}

pub(crate) fn problem(status: StatusCode, problem: &'static str) {
    count!("idempotency_problems_total", "problem" => problem);
    if status.is_server_error() {
        warn!(
            status = status.as_u16(),
            problem, "answering with a problem"
        );
    } else {
        info!(
            status = status.as_u16(),
            problem, "answering with a problem"
        );
    }
}

pub(crate) fn replay() {
    count!("idempotency_replays_total");
    debug!("replaying a stored response");
}

pub(crate) fn rollback(status: StatusCode) {
    let status = status.as_u16();
    info!(status, "rolling back the transaction of a failed handler");
}

/// `result` is what the run means to leave: `completed`, `released` or `unknown`.
pub(crate) fn run(result: &'static str) {
    count!("idempotency_runs_total", "result" => result);
    debug!(result, "the handler of a keyed request has ended");
}

pub(crate) fn store_error(operation: &'static str, error: &StoreError) {
    count!("idempotency_store_errors_total", "operation" => operation);
    warn!(operation, %error, "a call to the idempotency store failed");
}
