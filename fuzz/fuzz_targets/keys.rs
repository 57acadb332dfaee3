//! The server's key parser. Each line of the input is a key, and all go to one server.

#![no_main]

use std::collections::HashMap;

use fuzz::server::{Server, is_replay};
use http::{HeaderValue, StatusCode};
use tower_http_idempotency::{IdempotencyLayer, MemoryStore};

libfuzzer_sys::fuzz_target!(|data: &[u8]| fuzz::run(case(data)));

async fn case(data: &[u8]) {
    let server = Server::new(IdempotencyLayer::single_tenant(MemoryStore::default()));
    let mut answers = HashMap::new();
    for line in data.split(|byte| *byte == b'\n').take(3) {
        // Coverage does not lead a fuzzer to the limit on length, so a NUL stands for a long run.
        let parts: Vec<_> = line.splitn(2, |byte| *byte == 0).collect();
        let line = &parts.join(&[b'k'; 252][..])[..];
        #[cfg(fuzzing)]
        tower_http_idempotency::fuzzing::key(line);
        let Ok(key) = HeaderValue::from_bytes(line) else {
            continue;
        };

        let first = server.post(&key, "order").await;
        if first.status() == StatusCode::BAD_REQUEST {
            assert!(!is_plain(line), "refused {key:?}");
        } else {
            assert_eq!(first.status(), StatusCode::OK, "{key:?}");
            let meant = meaning(line);
            assert!((1..=255).contains(&meant.len()), "accepted {key:?}");
            assert_eq!(is_replay(&first), answers.contains_key(&meant), "{key:?}");
            let answer = answers.entry(meant).or_insert(first.body().clone());
            assert_eq!(first.body(), answer, "{key:?} got another key's answer");

            let repeat = server.post(&key, "order").await;
            assert!(
                is_replay(&repeat) && repeat.body() == answer,
                "{key:?} did not replay"
            );
            let reuse = server.post(&key, "another order").await;
            assert_eq!(reuse.status(), StatusCode::UNPROCESSABLE_ENTITY, "{key:?}");
        }
        assert_eq!(
            server.runs() as usize,
            answers.len(),
            "one run for each key: {key:?}"
        );
    }
}

/// Whether it is written as UUIDs, ULIDs and base64 are.
fn is_plain(key: &[u8]) -> bool {
    let is_usual = |byte: &u8| byte.is_ascii_alphanumeric() || b"-_+/=.:".contains(byte);
    (1..=255).contains(&key.len()) && key.iter().all(is_usual)
}

/// The key that an accepted value stands for: itself, or what is between its quotes.
fn meaning(value: &[u8]) -> Vec<u8> {
    let value = value.trim_ascii();
    let Some(quoted) = value.strip_prefix(b"\"") else {
        return value.to_vec();
    };
    let (mut bytes, mut key) = (quoted.iter(), Vec::new());
    loop {
        match bytes.next().expect("an accepted quote is closed") {
            b'"' => return key,
            b'\\' => key.extend(bytes.next()),
            byte => key.push(*byte),
        }
    }
}
