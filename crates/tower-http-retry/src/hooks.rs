//! What users' closures are given, and what they give back.

use std::{error::Error as StdError, fmt};

use bytes::Bytes;
use http::{HeaderMap, Response, StatusCode};

pub(crate) type HeadOrError<'a> = Result<(StatusCode, &'a HeaderMap), &'a (dyn StdError + 'static)>;

/// What an attempt came to, as the [`retry_if`](crate::RetryBuilder::retry_if) closure sees it.
pub struct Seen<'a> {
    pub(crate) worth_retrying: bool,
    pub(crate) outcome: HeadOrError<'a>,
    pub(crate) body: &'a [u8],
}

impl<'a> Seen<'a> {
    /// The layer's own verdict.
    pub fn worth_retrying(&self) -> bool {
        self.worth_retrying
    }

    /// The response's status, if there was a response.
    pub fn status(&self) -> Option<StatusCode> {
        self.outcome.ok().map(|(status, _)| status)
    }

    /// The response's headers, if there was a response.
    pub fn headers(&self) -> Option<&'a HeaderMap> {
        self.outcome.ok().map(|(_, headers)| headers)
    }

    /// What was read of the body: up to 64 KiB for a status of 400 or more, and otherwise only
    /// what [`buffer_response`](crate::RetryBuilder::buffer_response) read.
    pub fn body(&self) -> &'a [u8] {
        self.body
    }

    /// The error, if there was no response.
    pub fn error(&self) -> Option<&'a (dyn StdError + 'static)> {
        self.outcome.err()
    }
}

impl fmt::Debug for Seen<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Seen")
            .field("worth_retrying", &self.worth_retrying)
            .field("status", &self.status())
            .finish_non_exhaustive()
    }
}

/// What the [`verify`](crate::RetryBuilder::verify) hook learned about a request.
pub enum Verified {
    /// It took effect. The caller gets this response.
    Applied(Response<Bytes>),
    /// It has not taken effect **and no longer can**, so it is safe to send again. "Not found" is
    /// not enough while the first attempt may still be running.
    NotApplied,
    /// The upstream could not say. The call stops.
    Unknown,
}

impl fmt::Debug for Verified {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Applied(response) => f.debug_tuple("Applied").field(&response.status()).finish(),
            Self::NotApplied => f.write_str("NotApplied"),
            Self::Unknown => f.write_str("Unknown"),
        }
    }
}
