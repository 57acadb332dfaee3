//! `Content-Range` and the other headers of a resumed download.
//!
//! Each answer starts as a correct one, and the fuzzer replaces or removes its headers. The body
//! then holds the bytes that those headers describe, so a careless join shows as a wrong byte.

#![no_main]

use std::{
    collections::VecDeque,
    future::ready,
    io,
    pin::pin,
    sync::{Arc, Mutex},
};

use bytes::Bytes;
use futures_util::stream;
use fuzz::{Input, whole_number};
use http::{
    HeaderMap, HeaderName, Request, Response, StatusCode,
    header::{CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_RANGE, DATE, ETAG, LAST_MODIFIED, RANGE},
};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use tower::{Layer, service_fn};
use tower_http_retry::RetryLayer;

const FILE_LENGTH: u64 = 100;
const NAMES: &[&str] = &[
    "content-range",
    "content-length",
    "content-encoding",
    "etag",
    "last-modified",
    "date",
    "accept-ranges",
    "vary",
];

libfuzzer_sys::fuzz_target!(|data: &[u8]| fuzz::run(case(Input(data))));

async fn case(mut input: Input<'_>) {
    let mut upstream = Upstream::default();
    while upstream.script.len() < 6 {
        upstream.script.push_back(Step::read(&mut input));
    }
    let upstream = Arc::new(Mutex::new(upstream));
    let shared = upstream.clone();
    let client = RetryLayer::new().layer(service_fn(move |request: Request<()>| {
        let answer = shared.lock().unwrap().answer(request.headers());
        ready(answer.map(|answer| answer.map(|frames| StreamBody::new(stream::iter(frames)))))
    }));

    let request = Request::get("http://upstream.test/file").body(()).unwrap();
    let mut body = pin!(client.oneshot(request).await.unwrap().into_body());
    let mut received = Vec::new();
    let is_whole = loop {
        match body.frame().await {
            Some(Ok(frame)) => received.extend(frame.into_data().unwrap()),
            Some(Err(_)) => break false,
            None => break true,
        }
    };

    let heads = &upstream.lock().unwrap().heads;
    let (start, length) = (heads[0].start, received.len() as u64);
    assert_eq!(
        received,
        content(start, length, true),
        "wrong bytes: {heads:#?}"
    );
    if is_whole && heads.len() > 1 {
        let end = heads[0].end.or(heads[1].total);
        assert_eq!(start.checked_add(length), end, "wrong length: {heads:#?}");
    }
}

/// How one answer departs from the correct one.
struct Step {
    status: Option<StatusCode>,
    /// The length of the body, if it is not what the headers say.
    length: Option<u64>,
    is_cut: bool,
    /// A header with an empty value is removed.
    headers: HeaderMap,
}

impl Step {
    fn read(input: &mut Input<'_>) -> Self {
        Self {
            status: input.pick(&[
                None,
                Some(StatusCode::OK),
                Some(StatusCode::PARTIAL_CONTENT),
            ]),
            length: u64::from(input.byte()).checked_sub(1),
            is_cut: input.pick(&[false, true]),
            headers: input.headers(NAMES),
        }
    }
}

#[derive(Default)]
struct Upstream {
    script: VecDeque<Step>,
    heads: Vec<Head>,
}

impl Upstream {
    fn answer(
        &mut self,
        request: &HeaderMap,
    ) -> io::Result<Response<Vec<io::Result<Frame<Bytes>>>>> {
        let step = self
            .script
            .pop_front()
            .ok_or(io::ErrorKind::ConnectionRefused)?;
        let mut response = correct_head(numbers(request, RANGE)[0]);
        *response.status_mut() = step.status.unwrap_or(response.status());
        response.headers_mut().extend(step.headers.clone());
        for (name, _) in step.headers.iter().filter(|(_, value)| value.is_empty()) {
            response.headers_mut().remove(name);
        }

        let head = Head::of(&response);
        let is_original = self
            .heads
            .first()
            .is_none_or(|first| first.is_version_of(&head));
        let stated = head.end.unwrap_or(FILE_LENGTH).saturating_sub(head.start);
        let data = content(
            head.start,
            step.length.unwrap_or(stated.min(255)),
            is_original,
        );
        self.heads.push(head);

        let chunks = data.chunks(16).map(Bytes::copy_from_slice);
        let cut = step
            .is_cut
            .then(|| Err(io::ErrorKind::ConnectionReset.into()));
        Ok(response.map(|()| chunks.map(Frame::data).map(Ok).chain(cut).collect()))
    }
}

fn correct_head(from: Option<u64>) -> Response<()> {
    let mut head = Response::builder()
        .header(ETAG, "\"a\"")
        .header(LAST_MODIFIED, "Tue, 05 Jan 2027 10:00:00 GMT")
        .header(DATE, "Tue, 05 Jan 2027 10:00:30 GMT")
        .header(
            CONTENT_LENGTH,
            FILE_LENGTH.saturating_sub(from.unwrap_or(0)),
        );
    if let Some(from) = from {
        let range = format!("bytes {from}-{}/{FILE_LENGTH}", FILE_LENGTH - 1);
        head = head
            .status(StatusCode::PARTIAL_CONTENT)
            .header(CONTENT_RANGE, range);
    }
    head.body(()).unwrap()
}

/// What a response says that its body is.
#[derive(Debug)]
struct Head {
    start: u64,
    end: Option<u64>,
    total: Option<u64>,
    headers: HeaderMap,
}

impl Head {
    fn of(response: &Response<()>) -> Self {
        let headers = response.headers().clone();
        let (start, end, total) = if response.status() == StatusCode::OK {
            let length = headers
                .get(CONTENT_LENGTH)
                .and_then(|value| value.to_str().ok());
            let length = length.and_then(|text| text.trim().parse().ok());
            (0, length, length)
        } else {
            let [first, last, total] = numbers(&headers, CONTENT_RANGE);
            (
                first.unwrap_or(0),
                last.and_then(|last| last.checked_add(1)),
                total,
            )
        };
        Self {
            start,
            end,
            total,
            headers,
        }
    }

    /// Whether the heads prove that `later` has bytes of the same representation.
    fn is_version_of(&self, later: &Self) -> bool {
        let name = if self.headers.contains_key(ETAG) {
            ETAG
        } else {
            LAST_MODIFIED
        };
        let is_same = self.headers.get(&name).is_some_and(|validator| {
            !validator.as_bytes().starts_with(b"W/") && later.headers.get(&name) == Some(validator)
        });
        // A tag without quotes cannot go into `If-Range`, so the date must hold as well.
        let tag = self
            .headers
            .get(ETAG)
            .map(|tag| tag.as_bytes().trim_ascii());
        let is_same = is_same
            && (matches!(tag, Some([b'"', .., b'"']))
                || self.headers.get(LAST_MODIFIED) == later.headers.get(LAST_MODIFIED));
        let is_as_long = self
            .total
            .zip(later.total)
            .is_none_or(|(ours, theirs)| ours == theirs);
        is_same && is_as_long && self.encodings().eq(later.encodings())
    }

    fn encodings(&self) -> impl Iterator<Item = Vec<u8>> {
        let lines = self.headers.get_all(CONTENT_ENCODING).iter();
        lines
            .flat_map(|line| line.as_bytes().split(|byte| *byte == b','))
            .map(|name| name.trim_ascii().to_ascii_lowercase())
            .filter(|name| !name.is_empty() && name != b"identity")
    }
}

/// The first three runs of digits in a header. It shares no rule with the parser under test.
fn numbers(headers: &HeaderMap, name: HeaderName) -> [Option<u64>; 3] {
    let text = headers.get(name).map_or(&[][..], |value| value.as_bytes());
    let mut runs = text
        .split(|byte| !byte.is_ascii_digit())
        .filter_map(whole_number);
    [(); 3].map(|()| runs.next())
}

/// Each byte tells its offset, and its top bit marks another representation.
fn content(start: u64, length: u64, is_original: bool) -> Vec<u8> {
    let mark = if is_original { 0 } else { 0x80 };
    (0..length)
        .map(|at| ((start % 127 + at) % 127) as u8 | mark)
        .collect()
}
