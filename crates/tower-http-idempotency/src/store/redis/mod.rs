//! The store for Redis and Valkey. `record.lua` holds the operations.

use std::fmt;
use std::sync::LazyLock;
use std::time::Duration;

use bytes::Bytes;
use redis::aio::ConnectionLike;
use redis::{ErrorKind, FromRedisValue, RedisError, RedisResult, Script, Value};

use super::{Claim, Claimed, Record, State, Store, StoreError, size};

static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("record.lua")));

/// Keeps keys in Redis or Valkey, on one server or a cluster.
///
/// A key lasts only as long as Redis keeps its writes. To run nothing twice after a crash of
/// Redis, set `appendonly yes` and `appendfsync always`. Replication is asynchronous, so a
/// failover can lose the latest keys whatever the settings.
///
/// Its capacity in all is the server's `maxmemory`. On a cluster, a single tenant's keys spread
/// over all slots, and the keys of one scope share a slot.
///
/// ```no_run
/// use tower_http_idempotency::{IdempotencyLayer, RedisStore};
///
/// # async fn start() -> redis::RedisResult<()> {
/// // Or `ClusterClient::new(nodes)?.get_async_connection()`. Both kinds reconnect.
/// let connection = redis::Client::open("redis://127.0.0.1")?.get_connection_manager().await?;
/// let layer = IdempotencyLayer::single_tenant(RedisStore::new(connection).await?);
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct RedisStore<C = redis::aio::ConnectionManager> {
    connection: C,
    prefix: String,
    scope_capacity: Option<usize>,
}

impl<C: ConnectionLike + Clone + Send + Sync + 'static> RedisStore<C> {
    /// Checks that the server never evicts keys, and makes a store on it.
    ///
    /// # Errors
    ///
    /// If the server cannot be reached, or its `maxmemory-policy` is not `noeviction`. A server
    /// that will not tell its policy is accepted, with a warning in the log.
    pub async fn new(mut connection: C) -> RedisResult<Self> {
        // INFO rather than CONFIG GET, which most managed services turn off.
        let mut info = redis::cmd("INFO");
        let policies = match info.arg("memory").query_async(&mut connection).await {
            Ok(reply) => eviction_policies(reply),
            Err(error) if matches!(error.code(), Some("NOPERM" | "ERR")) => Vec::new(),
            Err(error) => return Err(error),
        };
        if policies.is_empty() {
            tracing::warn!("cannot read Redis's maxmemory-policy, which must be noeviction");
        }
        if let Some(policy) = policies.iter().find(|policy| *policy != "noeviction") {
            return Err(RedisError::from((
                ErrorKind::InvalidClientConfig,
                "an evicted idempotency key lets its request run twice",
                format!("set maxmemory-policy to noeviction, not {policy}"),
            )));
        }
        Ok(Self {
            connection,
            prefix: "idempotency".into(),
            scope_capacity: None,
        })
    }

    /// What every Redis key starts with. The default is `idempotency`. Give each service that
    /// shares a server its own; changing it forgets all keys.
    ///
    /// # Panics
    ///
    /// If it has a brace, which would change the cluster slot of a key.
    #[must_use]
    #[track_caller]
    pub fn prefix(mut self, prefix: impl Into<String>) -> Self {
        self.prefix = prefix.into();
        let has_brace = self.prefix.contains(['{', '}']);
        assert!(!has_brace, "a Redis key `prefix` must not have braces");
        self
    }

    /// The bytes held for one caller of a [scoped](crate::IdempotencyLayer::scoped) layer. There
    /// is no limit by default, since the store does not know the server's size. Room returns up to
    /// 1/32 of the retention time after a key expires.
    #[must_use]
    pub fn scope_capacity(mut self, bytes: usize) -> Self {
        self.scope_capacity = Some(bytes);
        self
    }

    /// The record's key, and its scope's. The braces put the two in one cluster slot.
    fn keys(&self, claim: &Claim) -> Vec<String> {
        let (prefix, id) = (&self.prefix, hex::encode(claim.id));
        match claim.scope.map(hex::encode) {
            None => vec![format!("{prefix}:{id}")],
            Some(scope) => vec![
                format!("{prefix}:{{{scope}}}:{id}"),
                format!("{prefix}:{{{scope}}}:usage"),
            ],
        }
    }

    async fn run<T: FromRedisValue>(
        &self,
        claim: &Claim,
        operation: Operation<'_>,
    ) -> Result<T, StoreError> {
        let (name, value, lease, size) = match operation {
            Operation::Claim => ("claim", &claim.fingerprint[..], claim.lease, size(0)),
            Operation::Renew(lease) => ("renew", &[][..], lease, size(0)),
            Operation::Complete(bytes) => ("complete", bytes, Duration::ZERO, size(bytes.len())),
            Operation::Release => ("release", &[][..], Duration::ZERO, 0),
        };
        let replaces = claim.replaces.as_ref().map_or(&[][..], |token| token);
        let reply = SCRIPT
            .key(self.keys(claim))
            .arg(name)
            .arg(&claim.token[..])
            .arg(value)
            .arg(replaces)
            .arg(lease.as_millis())
            .arg(claim.retention.as_millis())
            .arg(size)
            .arg(self.scope_capacity)
            .invoke_async(&mut self.connection.clone())
            .await
            .map_err(|error| match error.code() {
                Some("FULL") => StoreError::Full,
                Some("CORRUPT") => StoreError::Corrupt,
                _ => StoreError::unavailable(error),
            })?;
        // A conversion error quotes the reply, which may hold a stored body.
        T::from_redis_value(reply).map_err(|_| StoreError::unavailable("an unexpected reply"))
    }
}

enum Operation<'a> {
    Claim,
    Renew(Duration),
    Complete(&'a [u8]),
    Release,
}

/// The fingerprint, the token, whether the lease holds, and the outcome.
type Found = (Bytes, Bytes, bool, Option<Bytes>);

impl<C: ConnectionLike + Clone + Send + Sync + 'static> Store for RedisStore<C> {
    async fn claim(&self, claim: &Claim) -> Result<Claimed, StoreError> {
        let found: Option<Found> = self.run(claim, Operation::Claim).await?;
        let Some((fingerprint, token, leased, outcome)) = found else {
            return Ok(Claimed::Won);
        };
        Record::from_bytes(&fingerprint, &token, State::new(outcome, leased)).map(Claimed::Held)
    }

    async fn renew(&self, claim: &Claim, lease: Duration) -> Result<bool, StoreError> {
        self.run(claim, Operation::Renew(lease)).await
    }

    async fn complete(&self, claim: &Claim, outcome: Bytes) -> Result<bool, StoreError> {
        self.run(claim, Operation::Complete(&outcome)).await
    }

    async fn release(&self, claim: &Claim) -> Result<(), StoreError> {
        self.run(claim, Operation::Release).await
    }
}

impl<C> fmt::Debug for RedisStore<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisStore")
            .field("prefix", &self.prefix)
            .field("scope_capacity", &self.scope_capacity)
            .finish_non_exhaustive()
    }
}

/// One policy for each server: a cluster answers INFO with a map from node to text.
fn eviction_policies(info: Value) -> Vec<String> {
    match info {
        Value::Map(nodes) => (nodes.into_iter())
            .flat_map(|(_, info)| eviction_policies(info))
            .collect(),
        text => redis::InfoDict::from_redis_value(text)
            .ok()
            .and_then(|info| info.get("maxmemory_policy"))
            .into_iter()
            .collect(),
    }
}
