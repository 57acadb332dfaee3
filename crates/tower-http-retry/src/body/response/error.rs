use std::{error::Error as StdError, fmt};

use tower::BoxError;

use crate::{adapters::grpc, classify};

const LATE: &str = "the deadline passed before the response body ended";

/// A [`ResponseBody`](crate::ResponseBody) that did not reach its end.
///
/// The inner body's error, if there was one, is the [`source`](StdError::source).
pub struct BodyError {
    kind: Kind,
    source: Option<BoxError>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Cut,
    Deadline,
    Discarded,
}

impl BodyError {
    pub(super) fn cut(source: BoxError) -> Self {
        Self {
            kind: Kind::Cut,
            source: Some(source),
        }
    }

    pub(super) fn deadline(is_grpc: bool) -> Self {
        Self {
            kind: Kind::Deadline,
            source: is_grpc.then(|| grpc::status(true, LATE.to_owned(), None)),
        }
    }

    pub(super) fn discarded() -> Self {
        Self {
            kind: Kind::Discarded,
            source: None,
        }
    }

    pub(super) fn is_from_layer_beneath(&self) -> bool {
        classify::chain(self)
            .skip(1)
            .any(|cause| cause.is::<Self>())
    }

    /// Whether it was the call's deadline that ended the body.
    pub fn is_deadline(&self) -> bool {
        self.kind == Kind::Deadline
    }
}

impl fmt::Display for BodyError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.kind {
            Kind::Cut => "the response body was cut short",
            Kind::Deadline => LATE,
            Kind::Discarded => "the rest of the response body was dropped to wait for a retry",
        })
    }
}

impl fmt::Debug for BodyError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("BodyError").field(&self.kind).finish()
    }
}

impl StdError for BodyError {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        self.source.as_deref().map(|source| source as _)
    }
}
