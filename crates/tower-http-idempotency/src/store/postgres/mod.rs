//! The store for PostgreSQL.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use sqlx::PgPool;

use super::{Claim, Claimed, RESERVED_OUTCOME_BYTES, Store, StoreError};
use sweep::{Capacity, Sweeper};
use transactional::TransactionalStore;

mod queries;
mod sweep;
pub(crate) mod transactional;

/// Keeps keys in the PostgreSQL table `idempotency_keys`, found by the `search_path`.
///
/// The handler's writes and the record commit apart, so a process that dies between them leaves
/// "outcome unknown". [`transactional`](Self::transactional) closes that gap. Expired rows are
/// deleted in the background while requests arrive.
///
/// ```no_run
/// use tower_http_idempotency::{IdempotencyLayer, PostgresStore};
///
/// # async fn start() -> sqlx::Result<()> {
/// let store = PostgresStore::new(sqlx::PgPool::connect("postgres://localhost/shop").await?);
/// store.apply_schema().await?;
/// let layer = IdempotencyLayer::single_tenant(store);
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct PostgresStore {
    pool: PgPool,
    capacity: Capacity,
    sweeper: Arc<Sweeper>,
}

impl PostgresStore {
    /// The SQL that makes the table, for your own migration tool.
    pub const SCHEMA: &str = include_str!("schema.sql");

    /// A store on this pool. It sends nothing yet.
    pub fn new(pool: PgPool) -> Self {
        Self {
            pool,
            capacity: Capacity::default(),
            sweeper: Arc::default(),
        }
    }

    /// Runs [`SCHEMA`](Self::SCHEMA) unless the table exists. Every process may call it at once.
    ///
    /// # Errors
    ///
    /// If the database cannot be reached, or the role may not create the table.
    pub async fn apply_schema(&self) -> sqlx::Result<()> {
        let mut transaction = self.pool.begin().await?;
        sqlx::query("SELECT pg_advisory_xact_lock(hashtext('idempotency_keys'))")
            .execute(&mut *transaction)
            .await?;
        // Asked first, because `CREATE INDEX IF NOT EXISTS` would wait for every open transaction
        // on the table, and hold up all new ones meanwhile.
        let exists = sqlx::query_scalar::<_, bool>(
            "SELECT EXISTS (SELECT FROM pg_tables
             WHERE tablename = 'idempotency_keys' AND schemaname = ANY (current_schemas(false)))",
        );
        if !exists.fetch_one(&mut *transaction).await? {
            let schema = sqlx::raw_sql(Self::SCHEMA);
            schema.execute(&mut *transaction).await?;
        }
        transaction.commit().await
    }

    /// The bytes held in all. There is no limit by default, since the store does not know the
    /// disk's size.
    ///
    /// The limit is soft: usage is measured about once a second, and less often on a table so
    /// large that a scan takes over 50 ms. What arrives in between can pass it.
    #[must_use]
    pub fn capacity(mut self, bytes: u64) -> Self {
        self.capacity.total = bytes.try_into().ok();
        self.sweeper = Arc::default();
        self
    }

    /// The bytes held for one caller of a [scoped](crate::IdempotencyLayer::scoped) layer. There
    /// is no limit by default. It is as soft as [`capacity`](Self::capacity).
    #[must_use]
    pub fn scope_capacity(mut self, bytes: u64) -> Self {
        self.capacity.scope = bytes.try_into().ok();
        self.sweeper = Arc::default();
        self
    }

    /// Gives each handler the transaction that holds its key, so that the effect and the record
    /// commit together.
    pub fn transactional(self) -> TransactionalStore {
        TransactionalStore::new(self)
    }

    fn has_room_for_key(&self, claim: &Claim) -> bool {
        self.sweeper.start_if_due(&self.pool, self.capacity);
        self.sweeper.has_room(claim)
    }

    fn check_room_for(&self, outcome: &[u8], claim: &Claim) -> Result<(), StoreError> {
        let fits = outcome.len() <= RESERVED_OUTCOME_BYTES || self.sweeper.has_room(claim);
        fits.then_some(()).ok_or(StoreError::Full)
    }
}

impl Store for PostgresStore {
    async fn claim(&self, claim: &Claim) -> Result<Claimed, StoreError> {
        queries::claim(&self.pool, claim, self.has_room_for_key(claim)).await
    }

    async fn renew(&self, claim: &Claim, lease: Duration) -> Result<bool, StoreError> {
        queries::update(&self.pool, claim, lease, None).await
    }

    async fn complete(&self, claim: &Claim, outcome: Bytes) -> Result<bool, StoreError> {
        self.check_room_for(&outcome, claim)?;
        queries::update(&self.pool, claim, Duration::ZERO, Some(&outcome)).await
    }

    async fn release(&self, claim: &Claim) -> Result<(), StoreError> {
        queries::release(&self.pool, claim).await
    }
}

impl fmt::Debug for PostgresStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PostgresStore")
            .field("capacity", &self.capacity)
            .finish_non_exhaustive()
    }
}
