use tonic::{Status, body::Body};
use tower::BoxError;

use crate::body::{Replay, ReplayBody};

impl ReplayBody for Body {
    fn into_replay(self) -> Replay<Self> {
        Replay::boxed(self, Self::new).with_status(status)
    }
}

/// The cause to put under one of our errors, where tonic looks for its `Status`.
fn status(is_timeout: bool, message: String, source: Option<BoxError>) -> BoxError {
    let mut status = match is_timeout {
        true => Status::deadline_exceeded(message),
        false => Status::unavailable(message),
    };
    if let Some(source) = source {
        status.set_source(source.into());
    }
    status.into()
}
