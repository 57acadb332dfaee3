//! The preset over real sockets, through a tower stack and through reqwest-middleware.

use std::time::Duration;

use bytes::Bytes;
use fake_upstream::{FakeUpstream, Script, Step};
use http::Request;
use http_body_util::BodyExt;
use hyper_util::{client::legacy, rt::TokioExecutor};
use reqwest::redirect;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::TcpListener,
};
use tower::{BoxError, Layer};
use tower_http_retry::{Backoff, RetryLayer};

const HELLO: &str = "data: {\"text\":\"hello\"}\r\n\r\n";
const PROMPT: &str = r#"{"model":"m"}"#;

#[derive(Clone, Copy, Debug)]
enum Client {
    Http1,
    Http2,
    /// `RetryLayer::reqwest_client`.
    Reqwest,
    /// The layer as a middleware on a stock client.
    Middleware,
}

const CLIENTS: [Client; 4] = [
    Client::Http1,
    Client::Http2,
    Client::Reqwest,
    Client::Middleware,
];

impl Client {
    async fn post(self, url: String, body: &str) -> Result<reqwest::Body, BoxError> {
        let backoff = Backoff::fixed(Duration::from_millis(1));
        let layer = RetryLayer::llm().backoff(backoff).build();
        let client = match self {
            Self::Http1 | Self::Http2 => {
                let client = legacy::Client::builder(TokioExecutor::new())
                    .http2_only(matches!(self, Self::Http2))
                    .build_http();
                let request = Request::post(url).body(body.to_owned())?;
                let response = layer.layer(client).oneshot(request).await?;
                return Ok(reqwest::Body::wrap(response.into_body()));
            }
            Self::Reqwest => {
                layer.reqwest_client(reqwest::Client::builder(), redirect::Policy::none())?
            }
            Self::Middleware => reqwest_middleware::ClientBuilder::new(reqwest::Client::new())
                .with(layer)
                .build(),
        };
        Ok(client.post(url).body(body.to_owned()).send().await?.into())
    }

    async fn answer(self, url: String, body: &str) -> Result<Bytes, BoxError> {
        Ok(self.post(url, body).await?.collect().await?.to_bytes())
    }
}

fn events() -> Step {
    Step::ok().header("content-type", "text/event-stream")
}

/// Failures after which the request may have run.
fn failures() -> Vec<Step> {
    vec![
        Step::status(500),
        Step::status(409),
        Step::status(503).header("retry-after-ms", "1"),
        Step::ok().lose_response(),
        Step::ok().body("a whole answer").cut_after(3),
        events().chunk(HELLO).cut_after(10),
        events()
            .chunk(": ping\r\n\r\nevent: err")
            .pause(Duration::from_millis(5))
            .chunk("or\r\ndata: {\"error\":{\"type\":\"overloaded_error\"}}\r\n\r\n"),
    ]
}

#[tokio::test]
async fn a_generation_recovers_from_each_failure() {
    for client in CLIENTS {
        for failure in failures() {
            let case = format!("{client:?} {failure:?}");
            let api = FakeUpstream::start(Script::new([failure, events().chunk(HELLO)]));
            let answer = client.answer(api.url("/v1/responses"), PROMPT).await;
            assert_eq!(answer.expect(&case), HELLO, "{case}");
            let ledger = api.ledger();
            let bodies: Vec<_> = ledger.arrivals().iter().map(|sent| &sent.body).collect();
            assert_eq!(bodies, [PROMPT.as_bytes(); 2], "{case}");
        }
    }
}

#[tokio::test]
async fn a_batch_or_a_job_is_sent_once() {
    for (path, body) in [
        ("/v1/batches", PROMPT),
        ("/v1/responses", r#"{"background":true}"#),
    ] {
        for client in CLIENTS {
            for failure in failures() {
                let case = format!("{path} {client:?} {failure:?}");
                let api = FakeUpstream::start(Script::new([failure, Step::ok()]));
                let _ = client.answer(api.url(path), body).await;
                assert_eq!(api.ledger().arrivals().len(), 1, "{case}");
            }
        }
    }
}

#[tokio::test]
async fn the_first_event_arrives_while_the_stream_is_open() {
    for client in CLIENTS {
        let open = events().chunk(HELLO).chunk(HELLO).stall_after(HELLO.len());
        let api = FakeUpstream::start(Script::new([open]));
        let mut body = client.post(api.url("/v1/messages"), PROMPT).await.unwrap();
        let first = body.frame().await.unwrap().unwrap();
        assert_eq!(first.into_data().unwrap(), HELLO, "{client:?}");
    }
}

#[tokio::test]
async fn a_generation_recovers_from_an_answer_that_is_not_http() {
    for client in [Client::Http1, Client::Reqwest] {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}/v1/embeddings", listener.local_addr().unwrap());
        tokio::spawn(async move {
            for answer in [
                "garbled\r\n\r\n",
                "HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok",
            ] {
                let mut socket = BufReader::new(listener.accept().await.unwrap().0);
                socket.read_until(b'}', &mut Vec::new()).await.unwrap();
                socket.write_all(answer.as_bytes()).await.unwrap();
            }
        });
        assert_eq!(client.answer(url, PROMPT).await.unwrap(), "ok");
    }
}
