use axum_core::body::Body;

use crate::body::{Replay, ReplayBody};

impl ReplayBody for Body {
    fn into_replay(self) -> Replay<Self> {
        Replay::boxed(self, Self::new)
    }
}
