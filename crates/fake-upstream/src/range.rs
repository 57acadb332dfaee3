//! Narrows an answer to the byte range that a request asks for.

use std::ops::Range;

use http::{
    HeaderMap, HeaderValue, StatusCode,
    header::{CONTENT_LENGTH, CONTENT_RANGE, ETAG, IF_RANGE, LAST_MODIFIED, RANGE},
};

use crate::answer::Answer;

pub(crate) fn narrow(answer: &mut Answer, request: &HeaderMap) {
    if !answer.serves_ranges || answer.status != StatusCode::OK || changed(answer, request) {
        return;
    }
    let len = answer.len();
    let Some(range) = request.get(RANGE).and_then(|value| parse(value, len)) else {
        return;
    };
    let sent = if range.is_empty() {
        answer.status = StatusCode::RANGE_NOT_SATISFIABLE;
        "*".to_owned()
    } else {
        answer.status = StatusCode::PARTIAL_CONTENT;
        format!("{}-{}", range.start, range.end - 1)
    };
    let content_range = HeaderValue::try_from(format!("bytes {sent}/{len}"));
    let content_range = content_range.expect("digits make a valid header value");
    answer.headers.insert(CONTENT_RANGE, content_range);
    answer.headers.remove(CONTENT_LENGTH);
    answer.keep(range);
}

fn changed(answer: &Answer, request: &HeaderMap) -> bool {
    request.get(IF_RANGE).is_some_and(|validator| {
        let differs = |name| answer.headers.get(name) != Some(validator);
        validator.as_bytes().starts_with(b"W/") || (differs(ETAG) && differs(LAST_MODIFIED))
    })
}

/// An empty range cannot be satisfied. `None` is a header to ignore, as HTTP allows.
fn parse(value: &HeaderValue, len: usize) -> Option<Range<usize>> {
    let (unit, range) = value.to_str().ok()?.split_once('=')?;
    if !unit.trim().eq_ignore_ascii_case("bytes") {
        return None;
    }
    let (first, last) = range.split_once('-')?;
    let (first, last): (usize, usize) = match (first.trim(), last.trim()) {
        ("", suffix) => (len.saturating_sub(suffix.parse().ok()?), usize::MAX),
        (first, "") => (first.parse().ok()?, usize::MAX),
        (first, last) => (first.parse().ok()?, last.parse().ok()?),
    };
    (first <= last).then(|| first.min(len)..last.saturating_add(1).min(len))
}
