//! Wall time.

use std::time::Instant;

use tower::BoxError;

pub(crate) fn seconds(work: impl FnOnce() -> Result<(), BoxError>) -> Result<f64, BoxError> {
    let start = Instant::now();
    work()?;
    Ok(start.elapsed().as_secs_f64())
}
