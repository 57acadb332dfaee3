//! Whom a request is for, as keyed hashes: its origin, its account there, and its route.
//!
//! Paths and credentials may be secret, so neither is kept in clear.

use std::{
    cell::OnceCell,
    hash::{BuildHasher, Hash, Hasher, RandomState},
};

use http::{HeaderName, header};

use crate::{policy::Account, request::Snapshot};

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

/// Path segments past this depth do not tell routes apart.
const DEPTH: usize = 8;

/// The layer's random hash key.
#[derive(Debug, Default)]
pub(super) struct Keys(RandomState);

impl Keys {
    pub(super) fn target<'a>(&'a self, head: &'a Snapshot) -> Target<'a> {
        Target {
            keys: &self.0,
            head,
            origin: OnceCell::new(),
            account: OnceCell::new(),
            route: OnceCell::new(),
        }
    }
}

/// The hashes of one request, each worked out only if it is needed.
pub(super) struct Target<'a> {
    keys: &'a RandomState,
    head: &'a Snapshot,
    origin: OnceCell<u64>,
    account: OnceCell<u64>,
    route: OnceCell<Route>,
}

impl Target<'_> {
    /// Scheme, host and port, without regard to letter case or a default port.
    pub(super) fn origin(&self) -> u64 {
        *self.origin.get_or_init(|| {
            let (scheme, authority) = (self.head.scheme(), self.head.authority());
            let secure = scheme.eq_ignore_ascii_case("https");
            let default_port = if secure { ":443" } else { ":80" };
            let authority = authority.strip_suffix(default_port).unwrap_or(authority);
            let mut hasher = self.keys.build_hasher();
            secure.hash(&mut hasher);
            if authority.is_empty() {
                self.head.service_id().hash(&mut hasher);
            }
            for chunk in authority.as_bytes().chunks(32) {
                let lower = &mut [0; 32][..chunk.len()];
                lower.copy_from_slice(chunk);
                lower.make_ascii_lowercase();
                hasher.write(lower);
            }
            hasher.finish()
        })
    }

    /// The origin together with the credentials.
    pub(super) fn account(&self) -> u64 {
        *self.account.get_or_init(|| {
            let mut hasher = self.keys.build_hasher();
            self.origin().hash(&mut hasher);
            if let Some(account) = self.head.extension::<Account>() {
                account.hash(&mut hasher);
                return hasher.finish();
            }
            for value in CREDENTIALS.iter().filter_map(|name| self.head.header(name)) {
                without_signature(value).hash(&mut hasher);
            }
            hasher.finish()
        })
    }

    pub(super) fn route(&self) -> Route {
        *self
            .route
            .get_or_init(|| Route::new(self.keys, self.head.path()))
    }
}

/// AWS's `Authorization` names the account, and after a comma signs the one request.
fn without_signature(credential: &[u8]) -> &[u8] {
    let is_signed = credential.starts_with(b"AWS4-");
    let mut parts = credential.split(|byte| is_signed && *byte == b',');
    parts.next().unwrap_or_default()
}

/// The leading segments of a path. It stands for itself and every path beneath it.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Route {
    segments: [u32; DEPTH],
    depth: usize,
}

impl Route {
    pub(super) fn new(keys: &impl BuildHasher, path: &str) -> Self {
        let mut route = Self::default();
        for segment in path.split('/').filter(|s| !s.is_empty()).take(DEPTH) {
            route.segments[route.depth] = keys.hash_one(segment) as u32;
            route.depth += 1;
        }
        route
    }

    pub(super) fn covers(self, other: Self) -> bool {
        self.common(other).depth == self.depth
    }

    /// The longest prefix that covers both.
    pub(super) fn common(self, other: Self) -> Self {
        let depth = (0..self.depth.min(other.depth))
            .take_while(|&i| self.segments[i] == other.segments[i])
            .count();
        Self { depth, ..self }
    }
}
