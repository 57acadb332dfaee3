//! Turns scopes, keys and requests into fixed-size digests, so that no outside text reaches a
//! store. Every byte hashed here is part of the stored format.

use http::request::Parts;
use sha2::{Digest as _, Sha256};

use crate::outcome::VERSION;
use crate::store::{Digest, Fingerprint};

/// Of a key, or of a caller's identity.
pub(crate) fn of(text: &[u8]) -> Digest {
    Sha256::digest(text).into()
}

pub(crate) fn record_id(scope: Option<&Digest>, key: &Digest) -> Digest {
    of_parts(&[scope.map_or(&[], Digest::as_slice), key])
}

pub(crate) fn fingerprint(head: &Parts, body: &[u8]) -> Fingerprint {
    let mut fingerprint = [VERSION; _];
    fingerprint[1..].copy_from_slice(&of_parts(&[
        head.method.as_str().as_bytes(),
        head.uri.path().as_bytes(),
        head.uri.query().unwrap_or_default().as_bytes(),
        body,
    ]));
    fingerprint
}

/// The lengths keep `("ab", "c")` apart from `("a", "bc")`.
fn of_parts(parts: &[&[u8]]) -> Digest {
    let mut hash = Sha256::new();
    for part in parts {
        hash.update((part.len() as u64).to_be_bytes());
        hash.update(part);
    }
    hash.finalize().into()
}
