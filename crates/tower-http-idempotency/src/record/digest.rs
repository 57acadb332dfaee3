//! Turns scopes and keys into fixed-size digests, so that no outside text reaches a store.

use sha2::digest::Update;
use sha2::{Digest as _, Sha256};

use crate::store::Digest;

/// Of a key, or of a caller's identity. A key's digest is never stored: secrets derive from it.
pub(crate) fn of(text: &[u8]) -> Digest {
    Sha256::digest(text).into()
}

/// The same in every format version, so that old and new processes meet at one record.
pub(crate) fn record_id(scope: Option<&Digest>, key: &Digest) -> Digest {
    of_parts(&[scope.map_or(&[], Digest::as_slice), key])
}

pub(crate) fn of_parts(parts: &[&[u8]]) -> Digest {
    with_parts(Sha256::new(), parts).finalize().into()
}

/// The lengths keep `("ab", "c")` apart from `("a", "bc")`.
pub(super) fn with_parts<H: Update>(mut hash: H, parts: &[&[u8]]) -> H {
    for part in parts {
        hash.update(&(part.len() as u64).to_be_bytes());
        hash.update(part);
    }
    hash
}
