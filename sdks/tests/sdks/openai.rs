use async_openai::{
    Client,
    config::OpenAIConfig,
    error::OpenAIError,
    types::files::{CreateFileRequest, FileInput, FilePurpose},
};
use fake_upstream::{FakeUpstream, Script, Step};
use futures_util::StreamExt;
use tower_http_retry::{Error, Failure};

use crate::openai_example::{client, question};

fn start<const N: usize>(steps: [Step; N]) -> (FakeUpstream, Client<OpenAIConfig>) {
    let api = FakeUpstream::start(Script::new(steps));
    let config = OpenAIConfig::new().with_api_base(api.url("/v1"));
    (api, client(config.with_api_key("fake")).unwrap())
}

fn upload() -> CreateFileRequest {
    CreateFileRequest {
        file: FileInput::from_vec_u8("prompts.jsonl".to_owned(), b"a prompt".to_vec()),
        purpose: FilePurpose::Batch,
        expires_after: None,
    }
}

#[tokio::test]
async fn a_generation_gets_the_layers_attempts_and_none_of_the_sdks() {
    let (api, client) = start([Step::status(500)]);
    let error = client.chat().create(question()).await.unwrap_err();
    assert!(matches!(error, OpenAIError::ApiError(error) if error.status_code == 500));
    assert_eq!(api.ledger().arrivals().len(), 4);
}

#[tokio::test]
async fn an_upload_is_repeated_after_a_429_and_not_after_a_500() {
    let (api, client) = start([Step::status(429), Step::status(500)]);
    client.files().create(upload()).await.unwrap_err();
    let ledger = api.ledger();
    let [first, second] = ledger.arrivals() else {
        panic!("{ledger:?}");
    };
    assert!(String::from_utf8_lossy(&first.body).contains("a prompt"));
    assert_eq!(first.body, second.body);
}

#[tokio::test]
async fn the_sdks_error_holds_the_report() {
    let (api, client) = start([Step::ok().lose_response()]);
    let error = client.files().create(upload()).await.unwrap_err();
    let report = Error::find(&error).unwrap().report();
    assert_eq!(report.failure(), Some(Failure::OutcomeUnknown));
    assert_eq!((report.attempts(), api.ledger().arrivals().len()), (1, 1));
}

#[tokio::test]
async fn a_stream_that_begins_with_an_error_is_retried_and_then_read_as_it_comes() {
    let events = Step::ok().header("content-type", "text/event-stream");
    let chunk = r#"{"id":"1","object":"chat.completion.chunk","created":0,"model":"fake","choices":[{"index":0,"delta":{"content":"Hel"}}]}"#;
    let event = format!("data: {chunk}\n\n");
    let (api, client) = start([
        events
            .clone()
            .chunk("data: {\"error\":{\"type\":\"server_error\"}}\n\n"),
        events.chunk(event.repeat(3)).stall_after(2 * event.len()),
    ]);
    let mut stream = client.chat().create_stream(question()).await.unwrap();
    for _ in 0..2 {
        let chunk = stream.next().await.unwrap().unwrap();
        assert_eq!(chunk.choices[0].delta.content.as_deref(), Some("Hel"));
    }
    assert_eq!(api.ledger().arrivals().len(), 2);
}
