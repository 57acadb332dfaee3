//! What [`RetryLayer::llm`](crate::RetryLayer::llm) knows of LLM APIs: which routes create nothing
//! but their answer, and how a stream says that it has failed.

use http::{HeaderMap, Method, StatusCode};
use serde_json::Value;

use super::items;
use crate::request::Snapshot;

/// How the paths of generation and embedding end, in lower case. Gateways add prefixes.
const GENERATION_PATHS: &[&str] = &[
    // OpenAI, Azure, and the APIs modelled on them.
    "/completions",
    "/responses",
    "/responses/input_tokens",
    "/responses/compact",
    "/embeddings",
    "/moderations",
    "/images/generations",
    "/images/edits",
    "/images/variations",
    "/audio/speech",
    "/audio/transcriptions",
    "/audio/translations",
    // Anthropic. A bare `/messages` is a write in many APIs.
    "/v1/messages",
    "/v1/messages/count_tokens",
    "/v1/complete",
    // Gemini and Vertex AI.
    ":generatecontent",
    ":streamgeneratecontent",
    ":embedcontent",
    ":batchembedcontents",
    ":counttokens",
    ":computetokens",
    ":predict",
    ":rawpredict",
    ":streamrawpredict",
    // Cohere, and other rerankers.
    "/v1/chat",
    "/v2/chat",
    "/embed",
    "/rerank",
    // Ollama.
    "/api/chat",
    "/api/generate",
];

/// How Bedrock's paths end, after `/model/{id}`.
const BEDROCK_PATHS: &[&str] = &[
    "/invoke",
    "/invoke-with-response-stream",
    "/converse",
    "/converse-stream",
    "/count-tokens",
];

/// Beneath these collections a POST changes what is stored, however its path ends.
const STORED: &[&str] = &[
    "/threads/",
    "/assistants/",
    "/conversations/",
    "/batches/",
    "/files/",
    "/uploads/",
    "/vector_stores/",
    "/fine_tuning/",
];

/// The status that each error code in a stream stands for.
const EVENT_CODES: &[(&str, u16)] = &[
    ("invalid_request_error", 400),
    ("invalid_prompt", 400),
    ("context_length_exceeded", 400),
    ("content_filter", 400),
    ("authentication_error", 401),
    ("billing_error", 402),
    ("permission_error", 403),
    ("not_found_error", 404),
    ("request_too_large", 413),
    ("rate_limit_error", 429),
    ("rate_limit_exceeded", 429),
    ("too_many_requests", 429),
    ("insufficient_quota", 429),
    ("api_error", 500),
    ("server_error", 500),
    ("timeout_error", 504),
    ("overloaded_error", 529),
];

/// Whether a request only generates or embeds, so that a repeat costs tokens and nothing else.
pub(crate) fn is_generation(head: &Snapshot) -> bool {
    let path = head.path().trim_end_matches('/').to_ascii_lowercase();
    let path = path.replace("%3a", ":");
    let ends_with = |ends: &[&str]| ends.iter().any(|end| path.ends_with(end));
    head.method() == Method::POST
        && !STORED.iter().any(|collection| path.contains(collection))
        && (ends_with(GENERATION_PATHS) || path.contains("/model/") && ends_with(BEDROCK_PATHS))
}

/// Whether a body is a stream of server-sent events that can be read as it is.
pub(crate) fn is_event_stream(headers: &HeaderMap) -> bool {
    let is_events = |text: &str| text.to_ascii_lowercase().starts_with("text/event-stream");
    items(headers, "content-type").any(is_events)
        && items(headers, "content-encoding").all(|name| name.eq_ignore_ascii_case("identity"))
}

/// Reads a stream of server-sent events up to the end of its first event.
#[derive(Default)]
pub(crate) struct FirstEvent {
    /// How much of the stream has been looked at, and where the unfinished line starts.
    scanned: usize,
    line_start: usize,
    is_named_error: bool,
    data: Option<String>,
}

impl FirstEvent {
    /// Takes all of the stream so far, and says whether the first event is whole. Comments, which
    /// servers send to keep a connection open, are not events.
    pub(crate) fn is_whole(&mut self, stream: &[u8]) -> bool {
        while let Some(&byte) = stream.get(self.scanned) {
            let at = self.scanned;
            self.scanned += 1;
            if byte != b'\r' && byte != b'\n' {
                continue;
            }
            let line = &stream[self.line_start..at];
            self.line_start = self.scanned;
            let is_second_half_of_crlf = byte == b'\n' && stream[..at].ends_with(b"\r");
            if !line.is_empty() {
                self.add(&String::from_utf8_lossy(line));
            } else if !is_second_half_of_crlf && self.data.is_some() {
                return true;
            }
        }
        false
    }

    fn add(&mut self, line: &str) {
        match line.trim_start_matches('\u{feff}').split_once(':') {
            Some(("event", name)) => self.is_named_error = name.trim() == "error",
            Some(("data", text)) => self.data.get_or_insert_default().extend([text, "\n"]),
            _ => {}
        }
    }
}

/// If a stream's first event is an error: the status that it stands for, and its data.
pub(super) fn first_event_error(headers: &HeaderMap, body: &[u8]) -> Option<(StatusCode, String)> {
    if !is_event_stream(headers) {
        return None;
    }
    let mut event = FirstEvent::default();
    // A server may end a failed stream without the empty line, or without any line end.
    if !event.is_whole(body) {
        event.add(&String::from_utf8_lossy(&body[event.line_start..]));
    }
    let data = event.data?;
    let json: Value = serde_json::from_str(&data).unwrap_or_default();
    let error = [&json["error"], &json["response"]["error"]]
        .into_iter()
        .find(|error| error.is_object() || error.as_str().is_some_and(|text| !text.is_empty()))
        .or((event.is_named_error || json["type"] == "error").then_some(&json))?;
    // The SDKs take an error that they do not know for a fault of the server's.
    let status = [&error["code"], &error["type"]]
        .into_iter()
        .find_map(status_of_code)
        .unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    Some((status, data))
}

fn status_of_code(code: &Value) -> Option<StatusCode> {
    let code = code
        .as_str()
        .map_or_else(|| code.to_string(), str::to_owned);
    let mut known = EVENT_CODES.iter();
    let named = known.find(|(name, _)| name.eq_ignore_ascii_case(&code));
    let status = named.map(|(_, status)| *status).or(code.parse().ok())?;
    StatusCode::from_u16(status)
        .ok()
        .filter(|_| (400..600).contains(&status))
}
