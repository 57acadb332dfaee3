//! Whom a request is for, as keyed hashes: its origin, its account there, and its route.
//!
//! Paths and credentials may be secret, so neither is kept in clear.

use std::hash::{BuildHasher, Hash, Hasher, RandomState};

use http::{HeaderName, header};

use crate::policy::Account;

/// The headers by which servers tell one account from another.
static CREDENTIALS: [HeaderName; 9] = [
    header::AUTHORIZATION,
    HeaderName::from_static("x-api-key"),
    HeaderName::from_static("api-key"),
    HeaderName::from_static("apikey"),
    HeaderName::from_static("x-goog-api-key"),
    HeaderName::from_static("x-auth-token"),
    HeaderName::from_static("private-token"),
    HeaderName::from_static("ocp-apim-subscription-key"),
    HeaderName::from_static("x-shopify-access-token"),
];

/// What the control reads of a request. It reads nothing while all is well.
pub(crate) trait Target {
    fn scheme(&self) -> &str;

    /// The host and port. Empty for a relative URI.
    fn authority(&self) -> &str;

    /// Tells apart the upstreams of requests with a relative URI.
    fn service(&self) -> u64;

    /// The origin as operators see it.
    fn label(&self) -> String;

    fn path(&self) -> &str;

    fn header(&self, name: &HeaderName) -> Option<&[u8]>;

    /// The account that the caller has named.
    fn account(&self) -> Option<&Account>;
}

/// An account and a route at some origin.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct LineKey {
    pub(super) account: u64,
    pub(super) route: u64,
    /// If it does not, a layer beneath may add one, and the account may stand for many.
    pub(super) shows_credential: bool,
}

/// The layer's random hash key.
#[derive(Debug, Default)]
pub(super) struct Keys(RandomState);

impl Keys {
    /// Scheme, host and port, without regard to letter case or a default port.
    pub(super) fn origin(&self, target: &impl Target) -> u64 {
        let is_secure = target.scheme().eq_ignore_ascii_case("https");
        let default_port = if is_secure { ":443" } else { ":80" };
        let host = target.authority();
        let host = host.strip_suffix(default_port).unwrap_or(host);
        let mut hasher = self.0.build_hasher();
        is_secure.hash(&mut hasher);
        if host.is_empty() {
            target.service().hash(&mut hasher);
        }
        for chunk in host.as_bytes().chunks(32) {
            let lower = &mut [0; 32][..chunk.len()];
            lower.copy_from_slice(chunk);
            lower.make_ascii_lowercase();
            hasher.write(lower);
        }
        hasher.finish()
    }

    pub(super) fn line(&self, target: &impl Target) -> LineKey {
        let named = target.account();
        let guessed = CREDENTIALS.iter().filter(|_| named.is_none());
        let guessed = guessed.filter_map(|name| target.header(name).map(without_signature));
        let (mut account, mut shows_credential) = (self.0.build_hasher(), named.is_some());
        named.hash(&mut account);
        for credential in guessed {
            credential.hash(&mut account);
            shows_credential = true;
        }
        let mut route = self.0.build_hasher();
        for segment in target.path().split('/').filter(|segment| !is_id(segment)) {
            segment.hash(&mut route);
        }
        LineKey {
            account: account.finish(),
            route: route.finish(),
            shows_credential,
        }
    }
}

/// A number or a UUID is a quarter digits or more. The name of a model, such as `gpt-4o`, is not.
fn is_id(segment: &str) -> bool {
    4 * segment.bytes().filter(u8::is_ascii_digit).count() >= segment.len()
}

/// AWS's `Authorization` names the account, and after a comma signs the one request.
fn without_signature(credential: &[u8]) -> &[u8] {
    let is_signed = credential.starts_with(b"AWS4-");
    let mut parts = credential.split(|byte| is_signed && *byte == b',');
    parts.next().unwrap_or_default()
}
