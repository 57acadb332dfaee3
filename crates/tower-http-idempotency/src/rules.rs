//! Every decision about a key, as pure functions. They hold for all stores alike.

use std::borrow::Cow;
use std::time::Duration;

use http::{HeaderMap, HeaderValue, Method, Response, StatusCode};

use crate::body::Content;
use crate::key;
use crate::outcome::{self, Outcome};
use crate::problem::{Problem, SHOULD_RETRY};
use crate::settings::Settings;
use crate::store::{Claim, Claimed, State, StoreError, Token};

/// A response extension by which a handler vouches that it changed nothing.
///
/// The response is then not stored and the key is freed, so a repeat runs the handler again. In
/// transactional mode the transaction is rolled back.
///
/// ```
/// use axum::{Extension, http::StatusCode, response::IntoResponse};
/// use tower_http_idempotency::NoEffect;
///
/// async fn bank_is_closed() -> impl IntoResponse {
///     (StatusCode::SERVICE_UNAVAILABLE, Extension(NoEffect), [("retry-after", "2")])
/// }
/// ```
#[derive(Clone, Copy, Debug)]
pub struct NoEffect;

/// The key to deduplicate a request by, or `None` to pass it through.
pub(crate) fn admit<'a>(
    method: &Method,
    headers: &'a HeaderMap,
    settings: &Settings,
) -> Result<Option<Cow<'a, [u8]>>, Problem> {
    if method.is_idempotent() {
        return Ok(None);
    }
    match key::find(headers, &settings.header_name)? {
        None if settings.require_key => Err(Problem::KeyMissing),
        key => Ok(key),
    }
}

/// What to do with a request, given the store's answer to its claim.
pub(crate) enum Verdict {
    Run,
    /// Claim again, in place of this lapsed owner.
    TakeOver(Token),
    Replay(Response<Content>),
    Refuse(Problem),
}

pub(crate) fn judge(
    claim: &Claim,
    claimed: Result<Claimed, StoreError>,
    settings: &Settings,
) -> Verdict {
    let record = match claimed {
        Ok(Claimed::Won) => return Verdict::Run,
        Ok(Claimed::Held(record)) => record,
        Ok(Claimed::Contended) => return Verdict::Refuse(Problem::InProgress),
        Err(StoreError::Full) => return Verdict::Refuse(Problem::StoreFull),
        Err(StoreError::Corrupt) => return Verdict::Refuse(Problem::RecordUnreadable),
        Err(StoreError::Unavailable(_)) => return Verdict::Refuse(Problem::StoreUnavailable),
    };
    // Fingerprints of two formats cannot be compared, and a 422 would blame the client.
    if record.fingerprint[0] != outcome::VERSION {
        return Verdict::Refuse(Problem::RecordUnreadable);
    }
    if record.fingerprint != claim.fingerprint {
        return Verdict::Refuse(Problem::KeyReused);
    }
    match record.state {
        State::Completed(stored) => match outcome::decode(stored) {
            Some(Outcome::Response(mut response)) => {
                let replayed = HeaderValue::from_static("true");
                match (response.headers_mut()).try_insert("idempotent-replayed", replayed) {
                    Ok(_) => Verdict::Replay(response),
                    Err(_) => Verdict::Refuse(Problem::RecordUnreadable),
                }
            }
            Some(Outcome::StatusOnly(status)) => {
                Verdict::Refuse(Problem::ResponseNotStored(status))
            }
            None => Verdict::Refuse(Problem::RecordUnreadable),
        },
        // A database client that resends after a lost reply meets its own claim.
        _ if record.token == claim.token => Verdict::Run,
        State::Running => Verdict::Refuse(Problem::InProgress),
        State::Lapsed if !settings.rerun_unknown => Verdict::Refuse(Problem::OutcomeUnknown),
        State::Lapsed if claim.replaces.is_none() => Verdict::TakeOver(record.token),
        // Another request took the key over first, and has lapsed in its turn.
        State::Lapsed => Verdict::Refuse(Problem::InProgress),
    }
}

/// How to leave a claim that has no outcome to store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Exit {
    /// Forget the key.
    Release,
    /// Keep the key and end its lease, which reads as "outcome unknown".
    Lapse,
}

/// A key may be forgotten only if no run under it can have left an effect.
pub(crate) fn exit(claim: &Claim, may_have_applied: bool, transactional: bool) -> Exit {
    let earlier_run = claim.replaces.is_some();
    if transactional || !(may_have_applied || earlier_run) {
        Exit::Release
    } else {
        Exit::Lapse
    }
}

/// The answer when a handler panics.
pub(crate) fn after_panic(transactional: bool) -> Problem {
    if transactional {
        Problem::NotCommitted
    } else {
        Problem::OutcomeUnknown
    }
}

/// Whether a handler's response is still true although it was not stored.
///
/// Outside a transaction the effect stands, and so does the response. Inside, the writes may be
/// gone, and only a rejection of the request holds either way.
pub(crate) fn stands_unstored(status: StatusCode, transactional: bool) -> bool {
    !transactional || status.is_client_error()
}

/// A stored failure would only be replayed, so clients are told not to ask again.
pub(crate) fn mark_final(status: StatusCode, headers: &mut HeaderMap) {
    if status.is_client_error() || status.is_server_error() {
        headers.insert(SHOULD_RETRY, HeaderValue::from_static("false"));
    }
}

/// The lease to ask for once a key has been held for `held`, or `None` past the maximum.
pub(crate) fn next_lease(held: Duration, settings: &Settings) -> Option<Duration> {
    let left = settings.max_lease.saturating_sub(held);
    (!left.is_zero()).then(|| left.min(settings.lease))
}

/// A third of the lease, so that one renewal can fail without a lapse.
pub(crate) fn renewal_interval(settings: &Settings) -> Duration {
    settings.lease / 3
}

/// The longest wait before a write to the store is tried again.
pub(crate) fn retry_cap(failures: u32) -> Duration {
    let doubled = Duration::from_millis(100).saturating_mul(2u32.saturating_pow(failures));
    doubled.min(Duration::from_secs(5))
}
