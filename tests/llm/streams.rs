//! The first event of a stream, and silence.

use std::time::Duration;

use http::{Method, StatusCode};
use http_body_util::BodyExt;
use tokio::time::Instant;
use tower_http_retry::{Failure, Outcome, RetryLayer, StopReason};

use crate::mock::{Called, DAY, MINUTE, Reply, call, call_with, prompt};

const HELLO: &str = "data: {\"text\":\"héllo\"}\n\n";
const OVERLOADED: &str =
    "event: error\ndata: {\"type\":\"error\",\"error\":{\"type\":\"overloaded_error\"}}\n\n";

/// Generates, with a good stream for any attempt after the first.
async fn generate(first: Reply) -> Called {
    call(
        prompt("/v1/messages"),
        &[first, Reply::events().chunk(HELLO)],
    )
    .await
}

fn first_outcome(called: &Called) -> Outcome {
    called.report().history()[0].outcome
}

fn error_event(status: u16) -> Outcome {
    Outcome::ErrorEvent(StatusCode::from_u16(status).unwrap())
}

/// The ways in which servers may write the same event.
fn spellings(event: &str) -> Vec<String> {
    let prefixes = ["", "\u{feff}", ": keep-alive\n\n", "\nretry: 5\n\nid: 1\n"];
    let events = [
        event.to_owned(),
        event.replace(": ", ":"),
        event.replace("{\"", "{\ndata: \""),
    ];
    let texts = events.map(|event| prefixes.map(|prefix| format!("{prefix}{event}")));
    let line_ends = |text: &String| ["\n", "\r\n", "\r"].map(|end| text.replace('\n', end));
    texts.iter().flatten().flat_map(line_ends).collect()
}

#[tokio::test(start_paused = true)]
async fn an_error_event_is_classified_like_its_status() {
    for (data, status, attempts) in [
        (r#"{"type":"error","error":{"type":"api_error"}}"#, 500, 2),
        (r#"{"error":{"type":"rate_limit_error"}}"#, 429, 2),
        (r#"{"error":{"type":"timeout_error"}}"#, 504, 2),
        (r#"{"error":{"type":"invalid_request_error"}}"#, 400, 1),
        (r#"{"error":{"type":"permission_error"}}"#, 403, 1),
        (r#"{"error":{"type":"server_error","code":null}}"#, 500, 2),
        (r#"{"error":{"code":"server_is_overloaded"}}"#, 529, 2),
        (r#"{"error":{"code":"context_length_exceeded"}}"#, 400, 1),
        (r#"{"type":"error","code":"rate_limit_exceeded"}"#, 429, 2),
        (r#"{"type":"error","code":"insufficient_quota"}"#, 429, 1),
        (r#"{"response":{"error":{"code":"server_error"}}}"#, 500, 2),
        (r#"{"response":{"error":{"code":"bio_policy"}}}"#, 400, 1),
        (
            r#"{"response":{"error":{"code":"image_too_small"}}}"#,
            400,
            1,
        ),
        (r#"{"error":{"code":503,"status":"UNAVAILABLE"}}"#, 503, 2),
        (r#"{"error":{"status":"INVALID_ARGUMENT"}}"#, 400, 1),
        (r#"{"error":{"code":"401"}}"#, 401, 1),
        (r#"{"error":"something broke"}"#, 500, 2),
    ] {
        let called = generate(Reply::events().chunk(format!("data: {data}\n\n"))).await;
        let seen = (first_outcome(&called), called.attempts);
        assert_eq!(seen, (error_event(status), attempts), "{data}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_error_event_is_found_in_any_spelling_and_split_at_any_byte() {
    for text in spellings(OVERLOADED) {
        for at in 0..text.len() {
            let (start, rest) = text.as_bytes().split_at(at);
            let called = generate(Reply::events().chunk(start).chunk(rest).after(DAY, "")).await;
            assert_eq!(first_outcome(&called), error_event(529), "{text:?} at {at}");
            assert_eq!(called.text().await, HELLO);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn an_error_event_needs_no_data_and_no_end() {
    for text in [
        "event: error\n\n",
        "event: error\ndata: oops",
        OVERLOADED.trim_end(),
    ] {
        let called = generate(Reply::events().chunk(text)).await;
        assert_eq!(called.attempts, 2, "{text:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_good_stream_is_held_until_its_first_event_is_whole_and_no_longer() {
    let second = Duration::from_secs(1);
    for text in spellings(HELLO) {
        let reply = text
            .bytes()
            .fold(Reply::events(), |reply, byte| reply.after(second, [byte]));
        let called = generate(reply.after(MINUTE, OVERLOADED)).await;
        // The CR of the last CRLF ends the event.
        let bytes = text.len() - usize::from(text.ends_with("\r\n"));
        assert_eq!(called.elapsed, second * bytes as u32, "{text:?}");
        assert_eq!(called.text().await, text + OVERLOADED);
    }
}

#[tokio::test(start_paused = true)]
async fn nothing_else_is_taken_for_an_error() {
    for text in [
        "data: {\"error\":null}\n\n",
        "data: {\"error\":{}}\n\n",
        "data: {\"response\":{\"error\":null}}\n\n",
        "data: {\"text\":\"event: error\"}\n\n",
        ": event: error\ndata: [DONE]\n\n",
        "",
        &[HELLO, OVERLOADED].concat(),
    ] {
        let called = generate(Reply::events().chunk(text)).await;
        assert_eq!(called.attempts, 1, "{text:?}");
        assert_eq!(called.text().await, text);
    }
}

#[tokio::test(start_paused = true)]
async fn a_first_event_over_the_limit_is_passed_on_as_it_comes() {
    let start = format!("data: {{\"image\":\"{}", "A".repeat(100_000));
    for size in [1, 1000, start.len()] {
        let chunks = start.as_bytes().chunks(size);
        let reply = chunks.fold(Reply::events(), Reply::chunk);
        let called = generate(reply.after(MINUTE, "\"}\n\n")).await;
        assert_eq!((called.attempts, called.elapsed), (1, Duration::ZERO));
        assert_eq!(called.text().await, format!("{start}\"}}\n\n"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_hint_in_an_error_event_is_waited_for() {
    let event = r#"data: {"type":"error","code":"rate_limit_exceeded","message":"Please try again in 42s."}"#;
    let called = generate(Reply::events().chunk(event).chunk("\n\n")).await;
    assert_eq!(called.attempts, 2);
    assert!(called.elapsed >= Duration::from_secs(42));
}

#[tokio::test(start_paused = true)]
async fn the_last_error_event_reaches_the_caller_with_a_report() {
    let replies = [Reply::events().chunk(OVERLOADED)];
    let layer = RetryLayer::llm().max_attempts(3);
    let called = call_with(&layer.build(), prompt("/v1/messages"), &replies).await;
    assert_eq!(called.attempts, 3);
    assert_eq!(called.report().failure(), Some(Failure::Transient));
    assert_eq!(called.text().await, OVERLOADED);
}

#[tokio::test(start_paused = true)]
async fn an_error_event_never_repeats_a_write() {
    let replies = [Reply::events().chunk(OVERLOADED)];
    let called = call(prompt("/v1/threads/t/runs"), &replies).await;
    assert_eq!(called.attempts, 1);
    assert_eq!(called.report().stop_reason(), StopReason::NotRepeatable);
    assert_eq!(called.text().await, OVERLOADED);
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_fails_before_its_first_event_is_retried() {
    let half = Reply::events().chunk("data: {");
    let comments = (0..60).fold(Reply::events(), |reply, _| reply.after(MINUTE, ":\n\n"));
    for (reply, minutes) in [
        (half.clone().reset(), 0),
        (half.after(DAY, "}\n\n"), 5),
        (Reply::events().after(DAY, HELLO), 5),
        (comments, 10),
    ] {
        let called = generate(reply).await;
        let seen = (called.attempts, called.elapsed.as_secs() / 60);
        assert_eq!(seen, (2, minutes));
        assert_eq!(called.text().await, HELLO);
    }
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_falls_silent_later_ends_in_an_error() {
    let called = generate(Reply::events().chunk(HELLO).after(DAY, HELLO)).await;
    assert_eq!(called.attempts, 1);
    let (mut body, started) = (called.body(), Instant::now());
    let first = body.frame().await.unwrap().unwrap();
    assert_eq!(first.into_data().unwrap(), HELLO);
    assert!(body.frame().await.unwrap().is_err());
    assert_eq!(started.elapsed(), 5 * MINUTE);
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_goes_on_outlasts_every_limit() {
    let reply = (0..30).fold(Reply::events(), |reply, _| reply.after(4 * MINUTE, HELLO));
    assert_eq!(generate(reply).await.text().await, HELLO.repeat(30));
}

#[tokio::test(start_paused = true)]
async fn a_subscription_is_not_held_back_and_nor_is_a_stream_without_the_preset() {
    let replies = [Reply::events().after(MINUTE, OVERLOADED)];
    let mut subscribe = prompt("/v1/sessions/s/events/stream");
    *subscribe.method_mut() = Method::GET;
    assert_eq!(call(subscribe, &replies).await.elapsed, Duration::ZERO);

    let called = call_with(&RetryLayer::new(), prompt("/v1/messages"), &replies).await;
    assert_eq!(called.elapsed, Duration::ZERO);
}
