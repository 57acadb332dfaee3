//! The status of a gRPC call that ended in its response head.

use std::time::Duration;

use http::HeaderMap;

use super::{Class, Finding, Reply, items};

const OK: u8 = 0;
const INVALID_ARGUMENT: u8 = 3;
const DEADLINE_EXCEEDED: u8 = 4;
const NOT_FOUND: u8 = 5;
const ALREADY_EXISTS: u8 = 6;
const PERMISSION_DENIED: u8 = 7;
const RESOURCE_EXHAUSTED: u8 = 8;
const FAILED_PRECONDITION: u8 = 9;
const OUT_OF_RANGE: u8 = 11;
const UNIMPLEMENTED: u8 = 12;
const UNAVAILABLE: u8 = 14;
const UNAUTHENTICATED: u8 = 16;

const STATUS: &str = "grpc-status";
const PUSHBACK: &str = "grpc-retry-pushback-ms";

/// The `grpc-status` of a head. tonic's parser is of no use here: it panics on bad details.
pub(crate) fn grpc_status(headers: &HeaderMap) -> Option<u8> {
    items(headers, STATUS).next()?.parse().ok()
}

/// Whether the head of a gRPC call has a status other than OK, even an unreadable one.
pub(super) fn failed(headers: &HeaderMap) -> bool {
    headers.contains_key(STATUS) && grpc_status(headers) != Some(OK)
}

/// Classifies a call that [`failed`]. `stated` is the wait that its HTTP headers give.
pub(super) fn failure(headers: &HeaderMap, stated: Option<Duration>) -> Finding {
    let hint = items(headers, PUSHBACK)
        .filter_map(pushback)
        .chain(stated)
        .max();
    let finding = match grpc_status(headers) {
        Some(UNAVAILABLE | DEADLINE_EXCEEDED) => Finding::perhaps_processed(Class::Transient),
        // The code also reports a reply that was too large, after the handler ran. Only a wait
        // shows that the call was turned away.
        Some(RESOURCE_EXHAUSTED) if hint.is_some() => Finding::unprocessed(Class::RateLimited),
        Some(RESOURCE_EXHAUSTED) => Finding::perhaps_processed(Class::RateLimited),
        Some(
            INVALID_ARGUMENT | NOT_FOUND | ALREADY_EXISTS | PERMISSION_DENIED | FAILED_PRECONDITION
            | OUT_OF_RANGE | UNIMPLEMENTED | UNAUTHENTICATED,
        ) => Finding::unprocessed(Class::Permanent),
        _ => Finding::perhaps_processed(Class::Permanent),
    };
    Finding { hint, ..finding }
}

/// Whether the server asked for no retry, with a pushback that is negative or unreadable.
pub(super) fn forbids_retry(reply: &Reply<'_>) -> bool {
    reply.grpc && items(reply.headers, PUSHBACK).any(|text| pushback(text).is_none())
}

fn pushback(text: &str) -> Option<Duration> {
    let millis: i32 = text.parse().ok()?;
    Some(Duration::from_millis(millis.try_into().ok()?))
}
