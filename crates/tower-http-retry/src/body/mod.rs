//! Request bodies that can be sent again, and response bodies that keep the call's promises.

mod request;
mod response;

use bytes::Bytes;
use http_body::Frame;

pub(crate) use request::Upload;
pub use request::{BodyFactory, Recorded, Replay, ReplayBody};
pub use response::{BodyError, ResponseBody};
pub(crate) use response::{Download, Held, Reopen, Reopening};

fn data_len(frame: &Frame<Bytes>) -> u64 {
    frame.data_ref().map_or(0, |data| data.len() as u64)
}
