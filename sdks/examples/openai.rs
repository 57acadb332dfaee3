//! async-openai with the layer in place of its own retries, against a fake on a loopback port.

use async_openai::{
    Client,
    config::OpenAIConfig,
    middleware::HttpRequestFactory,
    types::chat::{ChatCompletionRequestUserMessage, CreateChatCompletionRequest},
};
use fake_upstream::{FakeUpstream, Script, Step};
use reqwest::redirect;
use tower::{BoxError, filter::AsyncFilter};
use tower_http_retry::RetryLayer;

/// `with_http_service` replaces the SDK's whole stack, and so its retries.
pub(crate) fn client(config: OpenAIConfig) -> Result<Client<OpenAIConfig>, BoxError> {
    let layer = RetryLayer::llm().build();
    let http = layer.reqwest_client(reqwest::Client::builder(), redirect::Policy::default())?;
    let service = AsyncFilter::new(http, async |call: HttpRequestFactory| call.build().await);
    let client = Client::with_config(config).with_http_service(service);
    Ok(client)
}

pub(crate) fn question() -> CreateChatCompletionRequest {
    CreateChatCompletionRequest {
        model: "fake".to_owned(),
        messages: vec![ChatCompletionRequestUserMessage::from("Say hello").into()],
        ..CreateChatCompletionRequest::default()
    }
}

#[tokio::main(flavor = "current_thread")]
pub(crate) async fn main() -> Result<(), BoxError> {
    let completion = r#"{"id":"1","object":"chat.completion","created":0,"model":"fake",
        "choices":[{"index":0,"message":{"role":"assistant","content":"Hello"}}]}"#;
    let steps = [
        Step::status(500),
        Step::ok().body(completion).cut_after(9),
        Step::ok().body(completion),
    ];
    let api = FakeUpstream::start(Script::new(steps));

    let client = client(
        OpenAIConfig::new()
            .with_api_base(api.url("/v1"))
            .with_api_key("fake"),
    )?;
    let answer = client.chat().create(question()).await?;

    let text = answer.choices[0].message.content.as_deref();
    let attempts = api.ledger().arrivals().len();
    println!("{text:?} after {attempts} attempts");
    assert_eq!((text, attempts), (Some("Hello"), 3));
    Ok(())
}
