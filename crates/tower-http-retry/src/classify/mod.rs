//! Says what happened to an attempt. Nothing here does I/O or reads a clock.

mod dialects;
mod document;
mod encoding;
mod error;
mod grpc;
mod hint;
mod request;
mod response;
#[cfg(test)]
mod tests;
mod time;

use std::time::{Duration, SystemTime};

use http::{HeaderMap, StatusCode};

pub use self::error::NotSent;
#[cfg(feature = "reqwest")]
pub(crate) use self::error::reqwest::FirstHop;
pub(crate) use self::{
    encoding::decoded,
    error::{Cause, chain, error, is_go_away, is_refused_stream},
    grpc::grpc_status,
    hint::exhausted_for,
    request::is_idempotent,
    response::{is_stream, is_success, response, wants_body},
};

/// What the outcome of one attempt shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Finding {
    pub(crate) class: Class,
    /// False only where the outcome shows that the request had no effect.
    pub(crate) processed: bool,
    /// The server's wait, from receipt of the head. `Duration::MAX` is one too long to hold.
    pub(crate) hint: Option<Duration>,
    /// The server showed that it deduplicates the request's key, which is grounds for a repeat.
    pub(crate) invited: bool,
    /// The response is the stored answer to an earlier request with the same key.
    pub(crate) replayed: bool,
}

impl Finding {
    /// The request had no effect.
    pub(crate) const fn unprocessed(class: Class) -> Self {
        Self {
            class,
            processed: false,
            hint: None,
            invited: false,
            replayed: false,
        }
    }

    /// The request may have had an effect.
    pub(crate) const fn perhaps_processed(class: Class) -> Self {
        Self {
            processed: true,
            ..Self::unprocessed(class)
        }
    }
}

/// The kind of outcome, by what another attempt could bring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    Success,
    /// A fault that may pass.
    Transient,
    /// The caller is too fast.
    RateLimited,
    /// An earlier request with the same idempotency key is still running.
    InProgress,
    /// The idempotency key was first used for another request, which may have had an effect.
    KeyReused,
    /// A daily, monthly or billing quota is used up.
    OutOfQuota,
    Permanent,
}

/// A response, with what is known of its request. It has no `Debug`, since it may hold secrets.
#[derive(Clone, Copy)]
pub(crate) struct Reply<'a> {
    pub(crate) status: StatusCode,
    pub(crate) headers: &'a HeaderMap,
    /// What was read of the body: nothing, all of it, or its start.
    pub(crate) body: &'a [u8],
    /// The request had an idempotency key.
    pub(crate) has_key: bool,
    /// A key went to an upstream that is declared to deduplicate.
    pub(crate) deduplicated: bool,
    /// An earlier attempt of this call may have been processed.
    pub(crate) after_perhaps_processed: bool,
    /// The request was gRPC.
    pub(crate) grpc: bool,
    /// The time left for the call.
    pub(crate) patience: Duration,
    /// The local time at receipt, for a response without a `Date`.
    pub(crate) clock: SystemTime,
}

/// The trimmed value of each `name` header that is text.
fn values<'a>(headers: &'a HeaderMap, name: &str) -> impl Iterator<Item = &'a str> + use<'a> {
    let lines = headers.get_all(name).into_iter();
    lines.filter_map(|line| Some(str::from_utf8(line.as_bytes()).ok()?.trim()))
}

/// Like [`values`], and undoes the joining of repeated headers with commas.
fn items<'a>(headers: &'a HeaderMap, name: &str) -> impl Iterator<Item = &'a str> + use<'a> {
    values(headers, name).flat_map(|line| line.split(',').map(str::trim))
}
