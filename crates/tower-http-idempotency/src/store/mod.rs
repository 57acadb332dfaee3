//! What a store must do, for those who write one.
//!
//! A store keeps one record for each [`Claim::id`], and changes it atomically. It decides nothing
//! about HTTP, and never sees a key or an identity: only digests and opaque bytes. Check yours with
//! [`conformance::run`].

use std::error::Error;
use std::fmt;
use std::time::Duration;

use bytes::Bytes;
use http::Extensions;

pub mod conformance;
pub(crate) mod memory;
#[cfg(feature = "postgres")]
pub(crate) mod postgres;
#[cfg(feature = "redis")]
pub(crate) mod redis;

/// A SHA-256 digest.
pub type Digest = [u8; 32];

/// A format version, then the digest of a request's method, path, query and body.
pub type Fingerprint = [u8; 33];

/// A random value that names one attempt to own a key.
pub type Token = [u8; 16];

/// An outcome up to this long is never refused for lack of room. The layer falls back on one to
/// record that a handler ran.
pub const RESERVED_OUTCOME_BYTES: usize = 16;

/// Where keys and their outcomes are kept.
///
/// Each method is one atomic step, timed by the store's own clock. The layer may drop a call at
/// any point, and may repeat it. A record must last until it expires or is released: a store that
/// evicts one lets its request run twice.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not an idempotency store",
    label = "expected a store here",
    note = "use `MemoryStore::default()`, or wrap a connection in `RedisStore` (feature `redis`) or a pool in `PostgresStore` (feature `postgres`)",
    note = "for another database, implement `tower_http_idempotency::store::Store`"
)]
pub trait Store: Send + Sync + 'static {
    /// Whether a claim opens a transaction for the handler to write in, which
    /// [`complete`](Self::complete) commits and [`release`](Self::release) or a lapse rolls back.
    const TRANSACTIONAL: bool = false;

    /// Creates a running record for `claim`, or returns the unexpired record that is in the way.
    ///
    /// A record is not in the way if it has lapsed and its token is [`Claim::replaces`]. The new
    /// record expires [`Claim::retention`] after its lease ends.
    fn claim(&self, claim: &Claim) -> impl Future<Output = Result<Claimed, StoreError>> + Send;

    /// Makes the lease end `lease` from now, even if it has lapsed, and the record expire
    /// [`Claim::retention`] after that. A zero lease lapses at once.
    ///
    /// Returns `false`, and changes nothing, unless the record has this token and no outcome.
    fn renew(
        &self,
        claim: &Claim,
        lease: Duration,
    ) -> impl Future<Output = Result<bool, StoreError>> + Send;

    /// Stores the outcome, even if the lease has lapsed, to expire [`Claim::retention`] from now.
    ///
    /// Returns `false`, and changes nothing, unless the record has this token and no outcome.
    fn complete(
        &self,
        claim: &Claim,
        outcome: Bytes,
    ) -> impl Future<Output = Result<bool, StoreError>> + Send;

    /// Deletes the record, if it has this token and no outcome.
    fn release(&self, claim: &Claim) -> impl Future<Output = Result<(), StoreError>> + Send;

    /// Adds to the request what its handler needs from a won claim, such as the transaction.
    fn lend(&self, _claim: &Claim, _extensions: &mut Extensions) {}
}

/// One request's bid for a key.
#[derive(Clone)]
pub struct Claim {
    /// Names the record. It covers both the scope and the key.
    pub id: Digest,
    /// The caller, for counting capacity. `None` for a single tenant.
    pub scope: Option<Digest>,
    /// To be kept in the record.
    pub fingerprint: Fingerprint,
    /// To be kept in the record. It fences every later write.
    pub token: Token,
    /// The token of a lapsed record to take over.
    pub replaces: Option<Token>,
    /// How long the first lease lasts: from 1 ms to ten years.
    pub lease: Duration,
    /// How long the record lasts once it has lapsed or completed: from 1 ms to ten years.
    pub retention: Duration,
}

/// A store's answer to a [`Claim`].
#[derive(Debug)]
pub enum Claimed {
    /// The record is now this claim's.
    Won,
    /// This record was there already, and is unchanged.
    Held(Record),
    /// Another claim has the key, and its record cannot be read yet.
    Contended,
}

/// What a store holds for a key.
#[derive(Clone, PartialEq, Eq)]
pub struct Record {
    /// That of the claim that made the record.
    pub fingerprint: Fingerprint,
    /// That of the claim that made the record.
    pub token: Token,
    /// How far it has come.
    pub state: State,
}

impl Record {
    /// Builds a record from what a database returned.
    ///
    /// # Errors
    ///
    /// [`StoreError::Corrupt`] if a length is wrong.
    pub fn from_bytes(fingerprint: &[u8], token: &[u8], state: State) -> Result<Self, StoreError> {
        Ok(Self {
            fingerprint: fingerprint.try_into().map_err(|_| StoreError::Corrupt)?,
            token: token.try_into().map_err(|_| StoreError::Corrupt)?,
            state,
        })
    }
}

/// How far a [`Record`] has come.
#[derive(Clone, PartialEq, Eq)]
pub enum State {
    /// No outcome yet, and the lease holds.
    Running,
    /// No outcome, and the lease has ended.
    Lapsed,
    /// The bytes given to [`Store::complete`].
    Completed(Bytes),
}

impl State {
    /// The state of a record with this outcome, if any, whose lease still holds or not.
    pub fn new(outcome: Option<Bytes>, leased: bool) -> Self {
        match outcome {
            Some(outcome) => Self::Completed(outcome),
            None if leased => Self::Running,
            None => Self::Lapsed,
        }
    }
}

/// Why a call to a store failed.
#[derive(Debug)]
pub enum StoreError {
    /// There is no room, in all or in the scope. Nothing was changed.
    Full,
    /// The record cannot be read. Nothing was changed.
    Corrupt,
    /// Any other failure. The call may have taken effect.
    Unavailable(Box<dyn Error + Send + Sync>),
}

impl StoreError {
    /// Wraps a database client's error. It is logged, so it must not quote stored bytes.
    pub fn unavailable(error: impl Into<Box<dyn Error + Send + Sync>>) -> Self {
        Self::Unavailable(error.into())
    }
}

impl fmt::Display for StoreError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Full => f.write_str("the idempotency store is full"),
            Self::Corrupt => f.write_str("a record in the idempotency store is corrupt"),
            Self::Unavailable(error) => write!(f, "the idempotency store is unavailable: {error}"),
        }
    }
}

impl Error for StoreError {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        match self {
            Self::Full | Self::Corrupt => None,
            Self::Unavailable(error) => Some(error.as_ref()),
        }
    }
}

impl fmt::Debug for Claim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Claim")
            .field("lease", &self.lease)
            .field("retention", &self.retention)
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Record")
            .field("state", &self.state)
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Running => f.write_str("Running"),
            Self::Lapsed => f.write_str("Lapsed"),
            Self::Completed(outcome) => write!(f, "Completed({} bytes)", outcome.len()),
        }
    }
}

/// What a record counts for against a capacity, besides its outcome: about what it takes in a
/// table and its indexes.
const RECORD_BYTES: usize = 384;

/// What a record with an outcome of this length counts for against a capacity.
fn size(outcome_len: usize) -> usize {
    RECORD_BYTES + outcome_len.saturating_sub(RESERVED_OUTCOME_BYTES)
}
