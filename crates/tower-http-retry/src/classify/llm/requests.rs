//! Which requests to an LLM API create nothing but their answer.

use bytes::Bytes;
use http::{
    HeaderMap, Method,
    header::{CONTENT_ENCODING, CONTENT_LENGTH},
};
use serde_json::Value;

use crate::{classify::items, request::Snapshot};

/// How the paths end that can only generate or embed, in lower case. Gateways add prefixes.
const STATELESS_PATHS: &[&str] = &[
    // OpenAI, Azure, and the APIs modelled on them.
    "/completions",
    "/responses/input_tokens",
    "/responses/compact",
    "/decisions",
    "/embeddings",
    "/moderations",
    "/images/generations",
    "/images/edits",
    "/images/variations",
    "/audio/speech",
    "/audio/transcriptions",
    "/audio/translations",
    // Anthropic.
    "/v1/messages/count_tokens",
    "/v1/complete",
    // Gemini and Vertex AI.
    ":embedcontent",
    ":batchembedcontents",
    ":counttokens",
    ":computetokens",
    // Cohere, and other rerankers.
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

/// How the paths end that generate, and whose body can ask for more.
const BODY_DECIDES_PATHS: &[&str] = &[
    "/responses",
    // A bare `/messages` is a write in many APIs.
    "/v1/messages",
    "/v1/chat",
    "/interactions",
    ":generatecontent",
    ":streamgeneratecontent",
    ":predict",
    ":rawpredict",
    ":streamrawpredict",
];

/// Beneath these collections a POST changes what is stored, however its path ends.
const STORED: &[&str] = &[
    "/threads/",
    "/assistants/",
    "/conversations/",
    "/sessions/",
    "/batches/",
    "/files/",
    "/uploads/",
    "/vector_stores/",
    "/fine_tuning/",
];

/// The members of a body that start a job, change stored state or reach other systems, as JSON
/// pointers.
const EFFECTS: &[&str] = &[
    // OpenAI's responses, and Gemini's interactions.
    "/background",
    "/conversation",
    "/agent",
    "/environment",
    // A stored prompt may have MCP tools.
    "/prompt/id",
    // Cohere.
    "/conversation_id",
    "/connectors",
    // Anthropic.
    "/thread",
    "/container",
    "/mcp_servers",
    // Vertex AI writes its images to a bucket.
    "/parameters/storageUri",
];

/// The same, in one of the body's `tools`: a container that exists already, or Gemini's MCP servers.
const TOOL_EFFECTS: &[&str] = &["/environment/container_id", "/mcpServers", "/mcp_servers"];

/// The types of tool with which the vendor calls an MCP server, which may do anything.
const MCP_TOOLS: &[&str] = &["mcp", "mcp_server"];

#[derive(PartialEq, Eq)]
enum Route {
    Stateless,
    BodyDecides,
    Other,
}

impl Route {
    fn of(head: &Snapshot) -> Self {
        let path = path(head);
        let ends_with = |ends: &[&str]| ends.iter().any(|end| path.ends_with(end));
        if head.method() != Method::POST || STORED.iter().any(|name| path.contains(name)) {
            Self::Other
        } else if ends_with(BODY_DECIDES_PATHS) {
            Self::BodyDecides
        } else if ends_with(STATELESS_PATHS) || path.contains("/model/") && ends_with(BEDROCK_PATHS)
        {
            Self::Stateless
        } else {
            Self::Other
        }
    }
}

fn path(head: &Snapshot) -> String {
    let path = head.path().trim_end_matches('/').to_ascii_lowercase();
    path.replace("%3a", ":")
}

/// Whether a request goes to a route that generates or embeds.
pub(crate) fn is_generation(head: &Snapshot) -> bool {
    Route::of(head) != Route::Other
}

/// Whether a repeat costs tokens and nothing else. `sent` gives all that was sent of the body, if
/// that is known.
pub(crate) fn only_generates(head: &Snapshot, sent: impl FnOnce() -> Option<Bytes>) -> bool {
    match Route::of(head) {
        Route::Stateless => true,
        Route::BodyDecides => {
            let coding = head.header(&CONTENT_ENCODING);
            coding.is_none_or(|coding| coding.eq_ignore_ascii_case(b"identity"))
                && sent().is_some_and(|body| !may_have_effect(&body))
        }
        Route::Other => false,
    }
}

fn may_have_effect(body: &[u8]) -> bool {
    let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
    let json: Value = match serde_json::from_slice(body) {
        Ok(json) => json,
        // No server acts on half an object, or on bare text. It may accept a form, or other faults.
        Err(error) => return !error.is_eof() && body.iter().any(|byte| b"{=".contains(byte)),
    };
    let mut tools = json["tools"].as_array().into_iter().flatten();
    sets_any(&json, EFFECTS)
        || tools.any(|tool| {
            MCP_TOOLS.iter().any(|name| tool["type"] == *name)
                || tool["container"].is_string()
                || sets_any(tool, TOOL_EFFECTS)
        })
}

/// Clients write a member that is not in use as `null`, `false` or `[]`.
fn sets_any(json: &Value, pointers: &[&str]) -> bool {
    let mut members = pointers.iter().filter_map(|pointer| json.pointer(pointer));
    members.any(|member| match member {
        Value::Null | Value::Bool(false) => false,
        Value::Array(items) => !items.is_empty(),
        _ => true,
    })
}

/// Whether a successful response is a generation's finished answer, and not one that is read as it
/// comes. Gemini streams a JSON array unless it is asked for events.
pub(crate) fn has_whole_answer(head: &Snapshot, response: &HeaderMap) -> bool {
    let is_json = items(response, "content-type").any(|text| {
        let media_type = text.split(';').next().unwrap_or_default();
        media_type.trim().eq_ignore_ascii_case("application/json")
    });
    is_generation(head)
        && (response.contains_key(CONTENT_LENGTH) || is_json && !path(head).contains(":stream"))
}
