//! Entry points for fuzzers, built with `--cfg fuzzing`. Each panics if a property fails.

use bytes::Bytes;

use crate::outcome::{self, Outcome};

/// Parses a key header's value. An accepted key is the same key once quoted.
pub fn key(value: &[u8]) {
    let Ok(key) = crate::key::parse(value) else {
        return;
    };
    assert!((1..=255).contains(&key.len()));
    let text = str::from_utf8(&key).expect("a key is ASCII");
    let quoted = format!("\"{}\"", text.replace('\\', r"\\").replace('"', r#"\""#));
    assert_eq!(crate::key::parse(quoted.as_bytes()), Ok(key));
}

/// Decodes a stored outcome. An accepted one keeps its status and body when stored again.
pub fn stored_record(bytes: &[u8]) {
    let Some(Outcome::Response(first)) = outcome::decode(Bytes::copy_from_slice(bytes)) else {
        return;
    };
    let encoded = outcome::encode(first.status(), first.headers(), first.body());
    let Some(Outcome::Response(second)) = outcome::decode(encoded) else {
        panic!("an encoded response does not decode");
    };
    assert_eq!(first.status(), second.status());
    assert_eq!(first.body().data, second.body().data);
}
