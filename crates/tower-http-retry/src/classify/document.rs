//! What an error response says of itself: its codes, messages and waits.

use std::time::{Duration, SystemTime};

use serde_json::{Map, Value};

use super::{
    Reply,
    dialects::{CODE_HEADERS, CODE_MEMBERS, MESSAGE_MEMBERS, NESTING_MEMBERS, WAIT_PHRASES},
    hint, items,
    time::{self, SECOND},
};

/// A parsed tree takes many times the memory of its text, and no real error is this long.
pub(super) const MAX_BODY: usize = 64 * 1024;

/// The facts of an error. All text is in lower case. A body that cannot be read gives none.
#[derive(Default)]
pub(super) struct Document {
    codes: Vec<String>,
    messages: Vec<String>,
    quota_ids: Vec<String>,
    /// The longest wait that a member of the body gives.
    pub(super) wait: Option<Duration>,
}

impl Document {
    pub(super) fn read(reply: &Reply<'_>) -> Self {
        let mut document = Self::default();
        for code in CODE_HEADERS
            .iter()
            .flat_map(|name| items(reply.headers, name))
        {
            document.add_code(code);
        }
        if reply.body.len() > MAX_BODY {
            return document;
        }
        // The content type is too often wrong to go by.
        let body = String::from_utf8_lossy(reply.body);
        let body = body.trim_start_matches('\u{feff}').trim_start();
        if let Some(code) = xml_code(body) {
            document.add_code(code);
        } else if let Ok(json) = serde_json::from_str(body) {
            document.add_json(&json, hint::server_time(reply.headers, reply.clock));
        }
        document
    }

    pub(super) fn has_code(&self, code: &str) -> bool {
        self.codes.iter().any(|own| own.eq_ignore_ascii_case(code))
    }

    pub(super) fn has_phrase(&self, phrase: &str) -> bool {
        self.after(phrase)
            .any(|rest| !rest.starts_with(char::is_alphanumeric))
    }

    pub(super) fn has_quota_id(&self, part: &str) -> bool {
        self.quota_ids.iter().any(|id| id.contains(part))
    }

    /// The wait that a message gives in words, as in "Please try again in 7m12s."
    pub(super) fn wait_in_words(&self) -> Option<Duration> {
        WAIT_PHRASES
            .iter()
            .flat_map(|phrase| self.after(phrase))
            .filter_map(leading_duration)
            .max()
    }

    /// What follows each use of `phrase` in a message.
    fn after<'a>(&'a self, phrase: &'a str) -> impl Iterator<Item = &'a str> {
        self.messages
            .iter()
            .flat_map(move |message| message.split(phrase).skip(1))
    }

    /// AWS writes `namespace#Code`, `Code:url` and `Code;Sender`.
    fn add_code(&mut self, text: &str) {
        let code = text
            .split([':', ';'])
            .next()
            .and_then(|name| name.rsplit('#').next());
        self.codes
            .extend(code.map(|code| code.trim().to_ascii_lowercase()));
    }

    /// serde_json refuses deep nesting, which bounds this recursion.
    fn add_json(&mut self, value: &Value, now: SystemTime) {
        match value {
            Value::Array(values) => values.iter().for_each(|value| self.add_json(value, now)),
            Value::Object(object) => self.add_object(object, now),
            _ => {}
        }
    }

    fn add_object(&mut self, object: &Map<String, Value>, now: SystemTime) {
        let text = |name: &&str| object.get(*name)?.as_str();
        CODE_MEMBERS
            .iter()
            .filter_map(text)
            .for_each(|code| self.add_code(code));
        self.messages.extend(
            MESSAGE_MEMBERS
                .iter()
                .filter_map(text)
                .map(str::to_ascii_lowercase),
        );
        self.quota_ids
            .extend(text(&"quotaId").map(str::to_ascii_lowercase));

        let is_retry_info =
            text(&"@type").is_some_and(|name| name.ends_with("google.rpc.RetryInfo"));
        let wait = object.get(if is_retry_info {
            "retryDelay"
        } else {
            "retry_after"
        });
        self.wait = self.wait.max(wait.and_then(|wait| seconds(wait, now)));

        for nested in NESTING_MEMBERS.iter().filter_map(|name| object.get(*name)) {
            self.add_json(nested, now);
        }
    }
}

fn seconds(value: &Value, now: SystemTime) -> Option<Duration> {
    match value {
        Value::String(text) => hint::stated_wait(text, SECOND, now),
        Value::Number(number) => hint::stated_wait(&number.to_string(), SECOND, now),
        _ => None,
    }
}

/// The longest run of words at the start of `text` that is a duration. A bare number is not one,
/// since its unit may be a word that is not known here.
fn leading_duration(text: &str) -> Option<Duration> {
    let words: Vec<_> = text.split_whitespace().take(6).collect();
    (1..=words.len()).rev().find_map(|count| {
        let run = words[..count].join(" ");
        let run = run.trim_end_matches(|c: char| c.is_ascii_punctuation());
        time::duration(run, SECOND).filter(|_| run.ends_with(char::is_alphabetic))
    })
}

/// The first `<Code>` of an XML error, as S3, EC2 and SQS send it.
fn xml_code(body: &str) -> Option<&str> {
    let (_, rest) = body.strip_prefix('<')?.split_once("<Code>")?;
    Some(rest.split_once("</Code>")?.0)
}

/// Whether `body` has a JSON member of this name. It is not parsed, since it may be cut short.
pub(super) fn has_member(body: &[u8], name: &str) -> bool {
    String::from_utf8_lossy(body)
        .split(&format!("\"{name}\""))
        .skip(1)
        .any(|rest| rest.trim_start().starts_with(':'))
}
