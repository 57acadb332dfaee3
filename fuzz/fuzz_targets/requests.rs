//! The server's comparison of JSON and multipart bodies, checked against serde_json and against a
//! change of boundary. The input is a content type on one line, then two bodies around a byte 0xFF.

#![no_main]

use bytes::Bytes;
use fuzz::{
    Input,
    server::{Server, is_replay},
};
use http::{HeaderValue, Request};
use serde_json::Value;
use tower_http_idempotency::{IdempotencyLayer, MemoryStore};

libfuzzer_sys::fuzz_target!(|data: &[u8]| fuzz::run(case(Input(data))));

const JSON: &[u8] = b"application/json";
const MULTIPART: &[u8] = b"multipart/form-data; boundary=b";

async fn case(mut input: Input<'_>) {
    let content_type = match input.pick(&[JSON, MULTIPART, b""]) {
        b"" => input.line(),
        usual => usual,
    };
    let mut bodies = input.0.splitn(2, |byte| *byte == 0xFF);
    let [first, second] = [(); 2].map(|()| bodies.next().unwrap_or_default());
    if HeaderValue::from_bytes(content_type).is_err() {
        return;
    }
    let server = Server::new(IdempotencyLayer::single_tenant(MemoryStore::default()));
    let is_same = async |content_type: &[u8], body: &[u8]| {
        let request = Request::post("/").header("idempotency-key", "key");
        let request = request.header("content-type", content_type);
        let request = request.body(Bytes::copy_from_slice(body).into()).unwrap();
        is_replay(&server.send(request).await)
    };
    is_same(content_type, first).await;
    assert!(
        is_same(content_type, first).await,
        "a request differs from itself"
    );

    let parse = |body| serde_json::from_slice::<Value>(body).ok();
    if first != second && is_same(content_type, second).await {
        let same_json = parse(first).is_some() && parse(first) == parse(second);
        let same_but_last_line_end = first.trim_ascii_end() == second.trim_ascii_end();
        assert!(
            same_json || same_but_last_line_end,
            "different requests are equal"
        );
    }

    #[cfg(fuzzing)]
    match tower_http_idempotency::fuzzing::canonical(
        &HeaderValue::from_bytes(content_type).unwrap(),
        first,
    ) {
        // serde_json stops one level sooner, and rewrites exponents.
        (1, _) if first.iter().filter(|byte| b"[{".contains(byte)).count() < 128 => {
            let value = parse(first).expect("malformed JSON was accepted");
            let has_exponent = first
                .windows(2)
                .any(|pair| matches!(pair, [b'0'..=b'9', b'e' | b'E']));
            let respelled = serde_json::to_vec_pretty(&value).unwrap();
            assert!(
                has_exponent || is_same(content_type, &respelled).await,
                "a spelling differs"
            );
        }
        (2, _) if content_type == MULTIPART => {
            let text = first.escape_ascii().to_string();
            if !text.contains("--c") {
                let mut respelled = first.to_vec();
                for at in (0..first.len()).filter(|at| first[..=*at].ends_with(b"--b")) {
                    respelled[at] = b'c';
                }
                let other = b"multipart/form-data; boundary=c";
                assert!(is_same(other, &respelled).await, "a new boundary differs");
            }
        }
        _ => {}
    }
}
