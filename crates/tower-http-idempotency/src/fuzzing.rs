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

#[cfg(test)]
mod tests {
    use http::{HeaderMap, StatusCode};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::body::Content;

    fn sample() -> Bytes {
        let fields = HeaderMap::from_iter([(http::header::AGE, 7.into())]);
        let content = Content::new("body".into(), Some(Box::new(fields.clone())));
        outcome::encode(StatusCode::CREATED, &fields, &content)
    }

    #[test]
    fn a_record_of_the_wrong_length_is_corrupt() {
        for whole in [sample(), outcome::encode_status(StatusCode::OK)] {
            assert!((0..whole.len()).all(|end| outcome::decode(whole.slice(..end)).is_none()));
            assert!(outcome::decode([&whole[..], &[0]].concat().into()).is_none());
            assert!(outcome::decode(whole).is_some());
        }
    }

    #[test]
    fn a_record_takes_no_more_memory_than_it_counts_for() {
        let encoded = sample().try_into_mut().unwrap();
        assert_eq!(encoded.capacity(), encoded.len());
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(5),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn any_key_is_handled(value in r#"[ \t]?"?[a-c\\", ;=é]{0,6}"?"#) {
            key(value.as_bytes());
        }

        #[test]
        fn any_damaged_record_is_handled(at in 0..sample().len(), byte: u8) {
            let mut bytes = sample().to_vec();
            bytes[at] = byte;
            stored_record(&bytes);
        }
    }
}
