use std::{fmt, time::Duration};

use http::StatusCode;

use super::ErrorKind;

/// One attempt of a call, in its [`Report`](crate::Report).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Attempt {
    /// 1 for the first.
    pub number: u32,
    /// What it came to.
    pub outcome: Outcome,
    /// The time from the inner `call` to the outcome.
    pub elapsed: Duration,
    /// The part of that spent on connecting, zero on a pooled connection. For a response it is
    /// known only with a [`ConnectTimerLayer`](crate::ConnectTimerLayer).
    pub connect_time: Option<Duration>,
    /// The backoff or hint that followed it.
    pub wait: Option<Duration>,
}

/// What an attempt came to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// A response with this status.
    Status(StatusCode),
    /// A response with this `grpc-status` in its head.
    Grpc(u8),
    /// No response.
    Error(ErrorKind),
    /// It was dropped unanswered: its twin in a hedge won, or the caller left.
    Abandoned,
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Status(status) => match status.canonical_reason() {
                Some(reason) => write!(f, "{} {reason}", status.as_str()),
                None => write!(f, "status {}", status.as_str()),
            },
            Self::Grpc(code) => write!(f, "gRPC status {code}"),
            Self::Error(kind) => kind.fmt(f),
            Self::Abandoned => f.write_str("abandoned"),
        }
    }
}
