//! Request bodies that can be sent again, and response bodies that keep the call's promises.

mod request;
mod response;

use bytes::Bytes;
use http::HeaderValue;
use http_body::Frame;

pub(crate) use request::Upload;
pub use request::{BodyFactory, Recorded, Replay, ReplayBody};
pub use response::{BodyError, ResponseBody};
pub(crate) use response::{Download, Held, Reopen, Reopening};

fn data_len(frame: &Frame<Bytes>) -> u64 {
    frame.data_ref().map_or(0, |data| data.len() as u64)
}

/// Whether a `Content-Type` starts with this media type, in any letter case.
pub(crate) fn starts_with(content_type: &HeaderValue, media_type: &str) -> bool {
    let start = content_type
        .as_bytes()
        .trim_ascii_start()
        .get(..media_type.len());
    start.is_some_and(|start| start.eq_ignore_ascii_case(media_type.as_bytes()))
}
