//! A timeout that costs nothing unless there is a wait.

use std::time::Duration;

use futures_util::future::poll_immediate;

/// `None` if `future` is not done in `time`. One that is ready at once reads no clock.
pub(crate) async fn within<F: Future + Unpin>(time: Duration, mut future: F) -> Option<F::Output> {
    match poll_immediate(&mut future).await {
        None => tokio::time::timeout(time, future).await.ok(),
        ready => ready,
    }
}
