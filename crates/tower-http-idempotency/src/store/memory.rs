//! The store that needs nothing started.

use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;

use super::{Claim, Claimed, Digest, Fingerprint, Record, State, Store, StoreError, Token, size};

/// More than the one record that a claim adds, so that expired ones never pile up under traffic.
const EXPIRED_PER_CLAIM: usize = 4;

/// Keeps keys in this process. Clones share them.
///
/// **A restart forgets every key**, and other processes never see them. When it is full, new keys
/// get 503 until old ones expire; no live key is evicted. It runs on tokio's clock.
///
/// ```
/// use tower_http_idempotency::MemoryStore;
///
/// let store = MemoryStore::default().capacity(256 << 20).scope_capacity(16 << 20);
/// ```
#[derive(Clone)]
pub struct MemoryStore {
    table: Arc<Mutex<Table>>,
}

impl Default for MemoryStore {
    fn default() -> Self {
        let table = Table {
            shards: (0..=u8::MAX).map(|_| HashMap::new()).collect(),
            expiries: BTreeSet::new(),
            used: 0,
            used_by_scope: HashMap::new(),
            capacity: 1 << 30,
            scope_capacity: 128 << 20,
        };
        Self {
            table: Arc::new(Mutex::new(table)),
        }
    }
}

impl MemoryStore {
    /// The bytes held in all, counting about 384 for a key besides its response. The default is
    /// 1 GiB: a day of 15 keys a second, with responses of 400 bytes.
    #[must_use]
    pub fn capacity(self, bytes: usize) -> Self {
        self.table().capacity = bytes;
        self
    }

    /// The bytes held for one caller of a [scoped](crate::IdempotencyLayer::scoped) layer. The
    /// default is 128 MiB, so that no one caller can fill the store.
    #[must_use]
    pub fn scope_capacity(self, bytes: usize) -> Self {
        self.table().scope_capacity = bytes;
        self
    }

    fn table(&self) -> MutexGuard<'_, Table> {
        self.table.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Store for MemoryStore {
    async fn claim(&self, claim: &Claim) -> Result<Claimed, StoreError> {
        self.table().claim(claim, Instant::now())
    }

    async fn renew(&self, claim: &Claim, lease: Duration) -> Result<bool, StoreError> {
        self.table().update(claim, lease, None, Instant::now())
    }

    async fn complete(&self, claim: &Claim, outcome: Bytes) -> Result<bool, StoreError> {
        (self.table()).update(claim, Duration::ZERO, Some(outcome), Instant::now())
    }

    async fn release(&self, claim: &Claim) -> Result<(), StoreError> {
        let mut table = self.table();
        if table.owns(claim, Instant::now()) {
            table.remove(&claim.id);
        }
        Ok(())
    }
}

impl fmt::Debug for MemoryStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let table = self.table();
        f.debug_struct("MemoryStore")
            .field("keys", &table.expiries.len())
            .field("bytes", &table.used)
            .field("capacity", &table.capacity)
            .finish_non_exhaustive()
    }
}

struct Entry {
    scope: Option<Digest>,
    fingerprint: Fingerprint,
    token: Token,
    leased_until: Instant,
    expires: Instant,
    outcome: Option<Bytes>,
}

impl Entry {
    fn new(claim: &Claim, leased_until: Instant, outcome: Option<Bytes>) -> Self {
        Self {
            scope: claim.scope,
            fingerprint: claim.fingerprint,
            token: claim.token,
            leased_until,
            expires: leased_until + claim.retention,
            outcome,
        }
    }

    fn size(&self) -> usize {
        size(self.outcome.as_ref().map_or(0, Bytes::len))
    }
}

struct Table {
    /// One map for each first byte of an ID: a single one would stall all requests while it grew.
    /// Entries are boxed, so that a map's spare slots cost little.
    shards: Vec<HashMap<Digest, Box<Entry>>>,
    expiries: BTreeSet<(Instant, Digest)>,
    used: usize,
    used_by_scope: HashMap<Digest, usize>,
    capacity: usize,
    scope_capacity: usize,
}

impl Table {
    fn claim(&mut self, claim: &Claim, now: Instant) -> Result<Claimed, StoreError> {
        for _ in 0..EXPIRED_PER_CLAIM {
            if !self.remove_one_expired(now) {
                break;
            }
        }
        if let Some(entry) = self.get(&claim.id, now) {
            let state = State::new(entry.outcome.clone(), now < entry.leased_until);
            if state != State::Lapsed || claim.replaces != Some(entry.token) {
                return Ok(Claimed::Held(Record {
                    fingerprint: entry.fingerprint,
                    token: entry.token,
                    state,
                }));
            }
        } else {
            self.make_room(claim, size(0), now)?;
        }
        self.put(claim.id, Entry::new(claim, now + claim.lease, None));
        Ok(Claimed::Won)
    }

    fn update(
        &mut self,
        claim: &Claim,
        lease: Duration,
        outcome: Option<Bytes>,
        now: Instant,
    ) -> Result<bool, StoreError> {
        if !self.owns(claim, now) {
            return Ok(false);
        }
        let updated = Entry::new(claim, now + lease, outcome);
        let growth = updated.size() - size(0);
        self.make_room(claim, growth, now)?;
        self.charge(claim.scope, growth);
        if let Some(entry) = self.shards[usize::from(claim.id[0])].get_mut(&claim.id) {
            self.expiries.remove(&(entry.expires, claim.id));
            self.expiries.insert((updated.expires, claim.id));
            **entry = updated;
        }
        Ok(true)
    }

    fn get(&self, id: &Digest, now: Instant) -> Option<&Entry> {
        let entry = self.shards[usize::from(id[0])].get(id)?;
        (now < entry.expires).then_some(entry)
    }

    fn owns(&self, claim: &Claim, now: Instant) -> bool {
        self.get(&claim.id, now)
            .is_some_and(|entry| entry.token == claim.token && entry.outcome.is_none())
    }

    fn make_room(&mut self, claim: &Claim, bytes: usize, now: Instant) -> Result<(), StoreError> {
        while bytes > self.room(claim.scope.as_ref()) {
            if !self.remove_one_expired(now) {
                return Err(StoreError::Full);
            }
        }
        Ok(())
    }

    fn room(&self, scope: Option<&Digest>) -> usize {
        let in_scope = scope.map_or(usize::MAX, |scope| {
            let used = self.used_by_scope.get(scope).unwrap_or(&0);
            self.scope_capacity.saturating_sub(*used)
        });
        in_scope.min(self.capacity.saturating_sub(self.used))
    }

    fn charge(&mut self, scope: Option<Digest>, bytes: usize) {
        self.used += bytes;
        if let Some(scope) = scope {
            *self.used_by_scope.entry(scope).or_default() += bytes;
        }
    }

    fn put(&mut self, id: Digest, entry: Entry) {
        let (scope, size, expires) = (entry.scope, entry.size(), entry.expires);
        if let Some(old) = self.shards[usize::from(id[0])].insert(id, Box::new(entry)) {
            self.forget(&id, &old);
        }
        self.charge(scope, size);
        self.expiries.insert((expires, id));
    }

    fn remove(&mut self, id: &Digest) {
        if let Some(entry) = self.shards[usize::from(id[0])].remove(id) {
            self.forget(id, &entry);
        }
    }

    /// Takes an entry that has left its shard out of the index and the counts.
    fn forget(&mut self, id: &Digest, entry: &Entry) {
        self.expiries.remove(&(entry.expires, *id));
        self.used -= entry.size();
        if let Some(scope) = entry.scope
            && let Some(used) = self.used_by_scope.get_mut(&scope)
        {
            *used -= entry.size();
            if *used == 0 {
                self.used_by_scope.remove(&scope);
            }
        }
    }

    fn remove_one_expired(&mut self, now: Instant) -> bool {
        let first = self.expiries.first().copied();
        let expired = first.filter(|(expires, _)| *expires <= now);
        expired.inspect(|(_, id)| self.remove(id)).is_some()
    }
}
