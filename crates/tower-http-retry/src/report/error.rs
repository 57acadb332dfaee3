use std::{error::Error as StdError, fmt, io, time::Duration};

use tower::BoxError;

use super::{Failure, Report, StopReason};
use crate::{
    adapters::grpc,
    classify::{self, Cause, Class},
    prepare::Snapshot,
};

/// A call that ended without a response.
///
/// The message says what happened, after how many attempts, why the call stopped and whether it may
/// have applied. It names the origin, but no path or query. The inner error, whose text may hold
/// anything, is left to [`source`](StdError::source).
pub struct Error(Box<Inner>);

struct Inner {
    kind: ErrorKind,
    report: Report,
    /// Method and origin.
    target: String,
    source: Option<BoxError>,
}

/// Why there was no response.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// No connection was made: DNS, TCP or TLS failed.
    Connect,
    /// The connection or stream broke, or the peer refused the stream.
    Transport,
    /// One attempt ran out of time: by `attempt_timeout`, or by a timeout beneath the layer.
    AttemptTimeout,
    /// The call's deadline passed.
    Deadline,
    /// The call's `max_elapsed` passed.
    MaxElapsed,
    /// The caller's own request body failed.
    RequestBody,
    /// The request was turned away in this process, by load shedding or `fail_fast`.
    Rejected,
    /// An error of a type that the layer does not know.
    Other,
}

impl ErrorKind {
    /// A short, stable name, for a metric's label.
    pub fn as_str(self) -> &'static str {
        self.names().0
    }

    /// Whether time ran out, in any of the three ways. A gateway answers these with 504.
    pub fn is_timeout(self) -> bool {
        matches!(
            self,
            Self::AttemptTimeout | Self::Deadline | Self::MaxElapsed
        )
    }

    fn names(self) -> (&'static str, &'static str) {
        match self {
            Self::Connect => ("connect", "could not connect"),
            Self::Transport => ("transport", "connection lost"),
            Self::AttemptTimeout => ("timeout", "attempt timed out"),
            Self::Deadline => ("deadline", "no response by the deadline"),
            Self::MaxElapsed => ("max_elapsed", "no response within `max_elapsed`"),
            Self::RequestBody => ("request_body", "request body failed"),
            Self::Rejected => ("rejected", "rejected locally"),
            Self::Other => ("_OTHER", "client error"),
        }
    }

    /// The kind for a call that stopped with no error of the inner service to show.
    pub(crate) fn of_stop(reason: StopReason) -> Self {
        match reason {
            StopReason::Deadline => Self::Deadline,
            StopReason::MaxElapsed => Self::MaxElapsed,
            _ => Self::Rejected,
        }
    }

    pub(crate) fn of_cause(cause: Cause) -> Self {
        match cause {
            Cause::Connect => Self::Connect,
            Cause::Timeout => Self::AttemptTimeout,
            Cause::Transport => Self::Transport,
            Cause::RequestBody => Self::RequestBody,
            Cause::Overloaded => Self::Rejected,
            Cause::Other => Self::Other,
        }
    }
}

impl fmt::Display for ErrorKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.names().1)
    }
}

impl Error {
    pub(crate) fn new(
        kind: ErrorKind,
        source: Option<BoxError>,
        report: Report,
        head: &Snapshot,
        is_grpc: bool,
    ) -> Self {
        let target = match head.scheme() {
            "" => head.method().to_string(),
            scheme => format!("{} {scheme}://{}", head.method(), head.authority()),
        };
        let mut error = Self(Box::new(Inner {
            kind,
            report,
            target,
            source,
        }));
        // For the other kinds tonic knows better than we do what the inner error means.
        if is_grpc && !matches!(kind, ErrorKind::RequestBody | ErrorKind::Other) {
            let message = error.to_string();
            error.0.source = Some(grpc::status(
                kind.is_timeout(),
                message,
                error.0.source.take(),
            ));
        }
        error
    }

    /// An error from before there was a call to report on.
    pub(crate) fn before_call(source: BoxError) -> Self {
        let report = Report {
            history: Vec::new(),
            stop_reason: StopReason::NotSendable,
            failure: Some(Failure::Permanent),
            may_have_applied: false,
            retry_after: None,
            elapsed: Duration::ZERO,
            budget_wait: Duration::ZERO,
            pacer_wait: Duration::ZERO,
            request_id: super::events::random_id(),
            key: None,
        };
        Self(Box::new(Inner {
            kind: ErrorKind::Other,
            report,
            target: "request".to_owned(),
            source: Some(source),
        }))
    }

    /// The error of a retry layer beneath, if `error` is one or was caused by one.
    pub(crate) fn find<'a>(error: &'a (dyn StdError + 'static)) -> Option<&'a Self> {
        classify::chain(error).find_map(|cause| cause.downcast_ref())
    }

    /// Why there was no response.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The attempts, why they stopped, and what to do next.
    pub fn report(&self) -> &Report {
        &self.0.report
    }

    /// The cause in words that cannot hold a secret.
    fn detail(&self) -> Option<String> {
        let (cause, finding) = classify::error(self.source()?);
        if cause == Cause::Connect && finding.class == Class::Permanent {
            return Some("the certificate, the TLS set-up or the URL is not valid".to_owned());
        }
        let io = classify::chain(self).find_map(|cause| cause.downcast_ref::<io::Error>())?;
        (io.kind() != io::ErrorKind::Other).then(|| io.kind().to_string())
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} failed", self.0.target)?;
        if let Some(detail) = self.detail() {
            write!(f, " ({detail})")?;
        }
        write!(f, ": {}", self.0.report)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Error")
            .field("kind", &self.0.kind)
            .field("message", &self.to_string())
            .field("request_id", &self.0.report.request_id)
            .finish_non_exhaustive()
    }
}

impl StdError for Error {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        self.0.source.as_deref().map(|source| source as _)
    }
}
