//! The stored form of what a handler answered.
//!
//! ```text
//! outcome = version:u8 status:u16 (0 | 1 fields bytes fields)    headers, body, trailers
//! fields  = count:u32 (bytes bytes sensitive:u8)*                name, value
//! bytes   = length:u32 u8*                                       integers are big-endian
//! ```

use bytes::{Buf, BufMut, Bytes};
use http::header::{CONNECTION, SET_COOKIE, TRANSFER_ENCODING};
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode};

use crate::body::Content;

/// The format of fingerprints and outcomes. A later release must go on reading this one.
pub(crate) const VERSION: u8 = 1;

/// The longest body that is stored: well within the format, and within what Redis takes.
pub(crate) const MAX_BODY: usize = 256 << 20;

const STATUS_ONLY: u8 = 0;
const WHOLE: u8 = 1;

pub(crate) enum Outcome {
    Response(Response<Content>),
    /// The handler answered, but its response could not be kept.
    StatusOnly(StatusCode),
}

pub(crate) fn encode_status(status: StatusCode) -> Bytes {
    start(status, STATUS_ONLY, 0).into()
}

pub(crate) fn encode(status: StatusCode, headers: &HeaderMap, content: &Content) -> Bytes {
    let none = HeaderMap::new();
    let trailers = content.trailers.as_deref().unwrap_or(&none);
    // Sized exactly, since the memory store keeps this very allocation and counts its length.
    let size = fields_size(headers) + 4 + content.data.len() + fields_size(trailers);
    let mut out = start(status, WHOLE, size);
    put_fields(&mut out, headers);
    put_bytes(&mut out, &content.data);
    put_fields(&mut out, trailers);
    out.into()
}

/// `None` if the bytes are corrupt, or of a version that this release does not know.
pub(crate) fn decode(mut input: Bytes) -> Option<Outcome> {
    if input.try_get_u8().ok()? != VERSION {
        return None;
    }
    let status = StatusCode::from_u16(input.try_get_u16().ok()?).ok()?;
    let outcome = match input.try_get_u8().ok()? {
        STATUS_ONLY => Outcome::StatusOnly(status),
        WHOLE => {
            let headers = take_fields(&mut input)?;
            let data = take_bytes(&mut input)?;
            let trailers = Some(take_fields(&mut input)?).filter(|fields| !fields.is_empty());
            let mut response = Response::new(Content::new(data, trailers.map(Box::new)));
            *response.status_mut() = status;
            *response.headers_mut() = headers;
            Outcome::Response(response)
        }
        _ => return None,
    };
    input.is_empty().then_some(outcome)
}

fn start(status: StatusCode, kind: u8, size: usize) -> Vec<u8> {
    let mut out = Vec::with_capacity(4 + size);
    out.put_u8(VERSION);
    out.put_u16(status.as_u16());
    out.put_u8(kind);
    out
}

/// A cookie is a credential, and the others describe a connection that a repeat does not share.
fn stored(fields: &HeaderMap) -> impl Iterator<Item = (&HeaderName, &HeaderValue)> {
    fields.iter().filter(|(name, _)| {
        !matches!(**name, SET_COOKIE | CONNECTION | TRANSFER_ENCODING) && *name != "keep-alive"
    })
}

fn fields_size(fields: &HeaderMap) -> usize {
    let sizes = stored(fields).map(|(name, value)| 9 + name.as_str().len() + value.len());
    4 + sizes.sum::<usize>()
}

fn put_fields(out: &mut Vec<u8>, fields: &HeaderMap) {
    out.put_u32(stored(fields).count() as u32);
    for (name, value) in stored(fields) {
        put_bytes(out, name.as_ref());
        put_bytes(out, value.as_bytes());
        out.put_u8(value.is_sensitive().into());
    }
}

fn put_bytes(out: &mut Vec<u8>, bytes: &[u8]) {
    out.put_u32(bytes.len() as u32);
    out.put_slice(bytes);
}

fn take_fields(input: &mut Bytes) -> Option<HeaderMap> {
    let mut fields = HeaderMap::new();
    for _ in 0..input.try_get_u32().ok()? {
        let name = HeaderName::from_bytes(&take_bytes(input)?).ok()?;
        let mut value = HeaderValue::from_maybe_shared(take_bytes(input)?).ok()?;
        value.set_sensitive(input.try_get_u8().ok()? != 0);
        fields.try_append(name, value).ok()?;
    }
    Some(fields)
}

fn take_bytes(input: &mut Bytes) -> Option<Bytes> {
    let length = input.try_get_u32().ok()? as usize;
    (length <= input.len()).then(|| input.split_to(length))
}
