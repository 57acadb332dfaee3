//! A generation whose request body asks for more than an answer.

use std::{convert::Infallible, time::Duration};

use bytes::Bytes;
use futures_util::stream;
use http::HeaderValue;
use http_body::Frame;
use http_body_util::{BodyExt, Full, StreamBody, combinators::UnsyncBoxBody};
use tower_http_retry::{BodyFactory, Failure, Hedge, Repeatable, RetryLayer, StopReason};

use crate::mock::{MINUTE, Reply, call, call_with, is_repeated, post, prompt};

const BACKGROUND: &str = r#"{"model":"m","background":true}"#;
const PLAIN: &str = r#"{"model":"m","background":false}"#;

fn streamed(bytes: &[u8], chunk: usize) -> UnsyncBoxBody<Bytes, Infallible> {
    let chunks = bytes.chunks(chunk).map(Bytes::copy_from_slice);
    let frames: Vec<_> = chunks.map(|chunk| Ok(Frame::data(chunk))).collect();
    StreamBody::new(stream::iter(frames)).boxed_unsync()
}

/// The answer must be the same for each way in which the layer keeps a body.
async fn assert_repeated(path: &str, body: &'static str, expected: bool) {
    let repeated = [
        is_repeated(post(path, body.to_owned())).await,
        is_repeated(post(path, Full::<Bytes>::from(body))).await,
        is_repeated(post(path, Full::<Bytes>::from(body).boxed())).await,
        is_repeated(post(path, reqwest::Body::from(body))).await,
        is_repeated(post(path, streamed(body.as_bytes(), 3))).await,
    ];
    assert_eq!(repeated, [expected; 5], "{path} {body}");
}

#[tokio::test(start_paused = true)]
async fn a_job_a_change_of_state_or_a_remote_tool_is_not_repeated() {
    for body in [
        BACKGROUND,
        "\u{feff} {\n \"background\" : true }",
        r#"{"back\u0067round":true}"#,
        r#"{"conversation":"conv_1"}"#,
        r#"{"conversation":{"id":"conv_1"}}"#,
        r#"{"tools":[{"type":"function"},{"type":"mcp"}]}"#,
        r#"{"tools":[{"type":"code_interpreter","container":"cntr_1"}]}"#,
        r#"{"tools":[{"type":"shell","environment":{"container_id":"cntr_1"}}]}"#,
        // Some servers accept this, and the layer cannot read it.
        r#"{"top_p":NaN,"background":true}"#,
    ] {
        assert_repeated("/v1/responses", body, false).await;
    }
    for (path, body) in [
        ("/v1/messages", r#"{"thread":{"type":"create"}}"#),
        ("/v1/messages", r#"{"container":"container_1"}"#),
        ("/v1/messages", r#"{"mcp_servers":[{"type":"url"}]}"#),
        ("/v1/messages", "to=123&text=hello"),
        ("/v1/responses", r#"{"prompt":{"id":"pmpt_1"}}"#),
        ("/v1/chat", r#"{"conversation_id":"c1"}"#),
        ("/v1/chat", r#"{"connectors":[{"id":"crm"}]}"#),
        ("/v1beta/interactions", BACKGROUND),
        ("/v1beta/interactions", r#"{"agent":"research"}"#),
        (
            "/v1beta/interactions",
            r#"{"tools":[{"type":"mcp_server"}]}"#,
        ),
        ("/m:generateContent", r#"{"tools":[{"mcpServers":[{}]}]}"#),
        ("/m:predict", r#"{"parameters":{"storageUri":"gs://b"}}"#),
    ] {
        assert_repeated(path, body, false).await;
    }
}

#[tokio::test(start_paused = true)]
async fn the_same_words_elsewhere_or_unset_change_nothing() {
    for body in [
        PLAIN,
        r#"{"conversation":null,"background":null,"mcp_servers":[]}"#,
        r#"{"input":"say \"background\":true","metadata":{"conversation":"c"}}"#,
        r#"{"previous_response_id":"resp_1","store":true}"#,
        r#"{"tools":[{"type":"image_generation","background":"opaque"}]}"#,
        r#"{"tools":[{"type":"code_interpreter","container":{"type":"auto"}}]}"#,
        r#"{"input":"half of a"#,
        "no JSON",
        "",
    ] {
        assert_repeated("/v1/responses", body, true).await;
    }
    assert_repeated("/v1/images/generations", r#"{"background":"auto"}"#, true).await;
}

#[tokio::test(start_paused = true)]
async fn a_body_that_cannot_be_read_is_repeated_only_where_it_cannot_matter() {
    for (path, expected) in [("/v1/responses", false), ("/v1/embeddings", true)] {
        let mut compressed = post(path, "compressed".to_owned());
        let coding = HeaderValue::from_static("zstd");
        compressed.headers_mut().insert("content-encoding", coding);
        assert_eq!(is_repeated(compressed).await, expected, "{path}");

        let open = || streamed(BACKGROUND.as_bytes(), 3);
        let mut reopened = post(path, open());
        reopened.extensions_mut().insert(BodyFactory::new(open));
        assert_eq!(is_repeated(reopened).await, expected, "{path}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_job_is_sent_again_after_a_rejection_or_on_the_callers_word() {
    let replies = [429, 529, 500].map(Reply::status);
    let called = call(post("/v1/responses", BACKGROUND.to_owned()), &replies).await;
    assert_eq!(called.attempts, 3);
    assert_eq!(called.report().stop_reason(), StopReason::NotRepeatable);
    assert_eq!(called.report().failure(), Some(Failure::OutcomeUnknown));

    let mut allowed = post("/v1/responses", BACKGROUND.to_owned());
    allowed.extensions_mut().insert(Repeatable::Yes);
    assert!(is_repeated(allowed).await);
}

#[tokio::test(start_paused = true)]
async fn a_job_is_not_hedged() {
    for (body, attempts) in [(BACKGROUND, 1), (PLAIN, 2)] {
        let layer = RetryLayer::llm().hedge(Hedge::default()).build();
        for _ in 0..200 {
            let quick = Reply::status(200).delay(Duration::from_millis(20));
            call_with(&layer, prompt("/v1/responses"), &[quick]).await;
        }
        let request = post("/v1/responses", Full::<Bytes>::from(body).boxed());
        let called = call_with(&layer, request, &[Reply::status(200).delay(MINUTE)]).await;
        assert_eq!(called.attempts, attempts, "{body}");
    }
}

#[tokio::test(start_paused = true)]
async fn audio_of_the_largest_size_is_repeated_without_a_stated_length() {
    let audio = streamed(&vec![0; 25 << 20], 64 << 10);
    assert!(is_repeated(post("/v1/audio/transcriptions", audio)).await);
}
