//! The layer's own answers, as RFC 9457 problem details.

use http::header::{CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderName, HeaderValue, Response, StatusCode};

use crate::body::{Body, Content};

/// Names the problem. Only the layer's own answers have it.
pub(crate) const PROBLEM: HeaderName = HeaderName::from_static("idempotency-problem");
pub(crate) const SHOULD_RETRY: HeaderName = HeaderName::from_static("x-should-retry");

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Problem {
    KeyMissing,
    KeyMalformed,
    KeyRepeated,
    KeyTooLong,
    CallerUnknown,
    BodyTooLarge,
    BodyTimeout,
    BodyUnreadable,
    KeyReused,
    InProgress,
    StoreUnavailable,
    StoreFull,
    ShuttingDown,
    OutcomeUnknown,
    /// Holds the status that the handler answered with.
    ResponseNotStored(StatusCode),
    RecordUnreadable,
    NotCommitted,
}

impl Problem {
    /// The status, the name in the type URI, the title and the detail. None needs JSON escaping.
    #[rustfmt::skip]
    fn text(self) -> (u16, &'static str, &'static str, &'static str) {
        match self {
            Self::KeyMissing => (400, "key-missing", "Idempotency key missing",
                "This operation needs an idempotency key header."),
            Self::KeyMalformed => (400, "key-malformed", "Idempotency key malformed",
                "Send printable ASCII, either as a quoted string, or bare without commas and quotes."),
            Self::KeyRepeated => (400, "key-repeated", "Idempotency key repeated",
                "Send the idempotency key header once."),
            Self::KeyTooLong => (400, "key-too-long", "Idempotency key too long",
                "A key has at most 255 characters."),
            Self::CallerUnknown => (403, "caller-unknown", "Caller unknown",
                "Only an identified caller may use an idempotency key."),
            Self::BodyTooLarge => (413, "body-too-large", "Request body too large",
                "The body is past the limit for a request with an idempotency key. It was not run."),
            Self::BodyTimeout => (408, "body-timeout", "Request body too slow",
                "The body did not arrive in time. The request was not run."),
            Self::BodyUnreadable => (400, "body-unreadable", "Request body unreadable",
                "The body ended in an error. The request was not run."),
            Self::KeyReused => (422, "key-reused", "Idempotency key already used",
                "The key was first used with another method, path, query or body."),
            Self::InProgress => (409, "in-progress", "Request in progress",
                "A request with this key is still running. Repeat it unchanged."),
            Self::StoreUnavailable => (503, "store-unavailable", "Idempotency store unavailable",
                "This attempt was not run. Repeat it with the same key."),
            Self::StoreFull => (503, "store-full", "Idempotency store full",
                "There is no room for a new key. The request was not run."),
            Self::ShuttingDown => (503, "shutting-down", "Server shutting down",
                "This attempt was not run. Repeat it with the same key."),
            Self::OutcomeUnknown => (500, "outcome-unknown", "Outcome unknown",
                "The request was started and left no result. It may have taken effect, so check before using a new key."),
            Self::ResponseNotStored(_) => (500, "response-not-stored", "Request ran, response not stored",
                "The request already ran, but its response could not be kept. It will not run again."),
            Self::RecordUnreadable => (500, "record-unreadable", "Stored record unreadable",
                "The record of this key is corrupt or in a newer format. An earlier request may have taken effect."),
            Self::NotCommitted => (500, "commit-unconfirmed", "Commit not confirmed",
                "The transaction was rolled back, or its commit went unconfirmed. Repeat the request with the same key."),
        }
    }

    pub(crate) fn into_response<B: http_body::Body>(self) -> Response<Body<B>> {
        let (status, name, title, detail) = self.text();
        tracing::debug!(status, problem = name, "answering with a problem");
        let extra = match self {
            Self::ResponseNotStored(first) => format!(r#","original_status":{}"#, first.as_u16()),
            _ => String::new(),
        };
        let json = format!(
            r#"{{"type":"urn:tower-http-idempotency:{name}","title":"{title}","status":{status},"detail":"{detail}"{extra}}}"#
        );

        let mut response = Response::new(Body::complete(Content::new(json.into(), None)));
        *response.status_mut() = StatusCode::from_u16(status).expect("a status from the table");
        let headers = response.headers_mut();
        let mut set = |name, value| headers.insert(name, HeaderValue::from_static(value));
        set(CONTENT_TYPE, "application/problem+json");
        set(PROBLEM, name);
        match self {
            Self::InProgress | Self::StoreUnavailable | Self::StoreFull | Self::ShuttingDown => {
                set(RETRY_AFTER, "1")
            }
            Self::OutcomeUnknown | Self::ResponseNotStored(_) | Self::RecordUnreadable => {
                set(SHOULD_RETRY, "false")
            }
            // Not a 503: clients read that as "not processed", and the commit may have landed.
            Self::NotCommitted => set(SHOULD_RETRY, "true"),
            _ => None,
        };
        response
    }
}

/// Removes the header from a response that the layer did not make. A handler may have copied it
/// from its own upstream, and a client would then believe that the handler had not run.
pub(crate) fn strip<B>(mut response: Response<B>) -> Response<B> {
    response.headers_mut().remove(PROBLEM);
    response
}
