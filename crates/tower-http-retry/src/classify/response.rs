//! Classifies a response: by its status, then by the dialects, then by the server's own word.

use http::HeaderMap;

use super::{
    Class, Finding, Reply,
    dialects::{Meaning, REPLAYED, RULES, Rule, SHOULD_RETRY, Sign},
    document::Document,
    grpc,
    hint::{self, Limits},
    items,
};

/// Content types whose bodies may go on for as long as the caller listens.
const STREAMS: &[&str] = &[
    "text/event-stream",
    "application/grpc",
    "application/x-ndjson",
    "multipart/x-mixed-replace",
];

/// Whether a body is meant to be read as it comes, and may never end.
pub(crate) fn is_stream(headers: &HeaderMap) -> bool {
    items(headers, "content-type").any(|text| {
        let text = text.to_ascii_lowercase();
        STREAMS.iter().any(|stream| text.starts_with(stream))
    })
}

/// Whether to read the start of the body before [`response`]: the attempt may be retried, or its
/// body may change the verdict.
pub(crate) fn wants_body(reply: &Reply<'_>) -> bool {
    if is_stream(reply.headers) || grpc::failed(reply) {
        return false;
    }
    rules_for(reply).next().is_some()
        || !matches!(response(reply).class, Class::Success | Class::Permanent)
}

/// Says what a response shows about its attempt.
pub(crate) fn response(reply: &Reply<'_>) -> Finding {
    let finding = if grpc::failed(reply) {
        grpc::failure(reply.headers, hint::stated(reply.headers, reply.clock))
    } else if reply.status.as_u16() < 400 {
        return Finding::perhaps_processed(Class::Success);
    } else {
        failure(reply)
    };
    with_servers_word(finding, reply)
}

fn failure(reply: &Reply<'_>) -> Finding {
    let document = Document::read(reply);
    let limits = Limits::read(reply.headers, reply.clock);
    let in_headers = hint::stated(reply.headers, reply.clock);

    let shows = |sign: &Sign| match sign {
        Sign::Code(codes) => codes.iter().any(|code| document.has_code(code)),
        Sign::Phrase(phrases) => phrases.iter().any(|phrase| document.has_phrase(phrase)),
        Sign::QuotaId(parts) => parts.iter().any(|part| document.has_quota_id(part)),
        Sign::Header(name) => reply.headers.contains_key(*name),
        Sign::Hint => in_headers.is_some(),
        Sign::Exhausted => limits.exhausted,
    };
    let rule = rules_for(reply).find(|rule| rule.signs.iter().all(shows));

    // A 429 itself says that nothing remains. A wait in its message goes before a reset, which
    // may be the time to a full refill.
    let implied = match reply.status.as_u16() {
        429 => document
            .wait_in_words()
            .or(limits.reset)
            .or(limits.uncounted_reset),
        _ => limits.reset,
    };
    let stated = in_headers.max(document.wait);
    let hint = stated.or(implied).or(rule.and_then(|rule| rule.wait));
    let fits = hint.is_some_and(|wait| wait < reply.patience);

    let finding = match rule.map(|rule| rule.meaning) {
        Some(Meaning::RateLimit) => Finding::unprocessed(Class::RateLimited),
        Some(Meaning::RefillingQuota) if fits => Finding::unprocessed(Class::RateLimited),
        Some(Meaning::RefillingQuota | Meaning::OutOfQuota) => {
            Finding::unprocessed(Class::OutOfQuota)
        }
        Some(Meaning::Hopeless) => Finding::unprocessed(Class::Permanent),
        Some(Meaning::Fault) => Finding::perhaps_processed(Class::Transient),
        None => by_status(reply, in_headers.is_some()),
    };
    Finding { hint, ..finding }
}

fn rules_for(reply: &Reply<'_>) -> impl Iterator<Item = &'static Rule> {
    let status = reply.status.as_u16();
    RULES
        .iter()
        .filter(move |rule| rule.statuses.contains(&status))
}

fn by_status(reply: &Reply<'_>, states_wait: bool) -> Finding {
    match reply.status.as_u16() {
        429 => Finding::unprocessed(Class::RateLimited),
        409 if reply.deduplicated => Finding::perhaps_processed(Class::InProgress),
        // A proxy also sends a bare 503 when it loses the origin in mid-request.
        503 if states_wait => Finding::unprocessed(Class::Transient),
        421 | 425 | 529 => Finding::unprocessed(Class::Transient),
        408 | 500 | 502..=504 | 520..=524 => Finding::perhaps_processed(Class::Transient),
        400..=499 | 501 | 505 => Finding::unprocessed(Class::Permanent),
        _ => Finding::perhaps_processed(Class::Permanent),
    }
}

/// Applies what the server says outright about a retry. "No" outranks "yes".
fn with_servers_word(mut finding: Finding, reply: &Reply<'_>) -> Finding {
    let says = |names: &[&str], word: &str| {
        names
            .iter()
            .flat_map(|name| items(reply.headers, name))
            .any(|text| text.eq_ignore_ascii_case(word))
    };
    let replayed = says(REPLAYED, "true");
    let declined = says(SHOULD_RETRY, "false");

    // An idempotency layer stores even these refusals, since the handler may have had an effect
    // before it sent one, and marks them so.
    let may_be_stored = finding.class == Class::RateLimited && reply.grpc
        || matches!(reply.status.as_u16(), 429 | 500..);
    finding.processed |= replayed || declined && may_be_stored;

    if finding.class == Class::OutOfQuota {
        return finding;
    }
    if replayed || declined || grpc::forbids_retry(reply) {
        finding.class = Class::Permanent;
    } else if says(SHOULD_RETRY, "true") {
        finding.invited = true;
        if finding.class == Class::Permanent {
            finding.class = Class::Transient;
        }
    }
    finding
}
