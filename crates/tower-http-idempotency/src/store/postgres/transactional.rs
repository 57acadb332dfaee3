//! Transactional mode: the key's row, the handler's writes and the outcome in one transaction.

use std::collections::HashMap;
use std::fmt;
use std::ops::DerefMut;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use bytes::Bytes;
use http::Extensions;
use sqlx::{AssertSqlSafe, PgConnection, PgTransaction};
use tokio::sync::{Mutex as AsyncMutex, MutexGuard as AsyncGuard};

use super::{PostgresStore, queries};
use crate::store::{Claim, Claimed, Store, StoreError, Token};

/// A [`PostgresStore`] that lends each handler the [`Transaction`] holding its key.
///
/// What the handler writes there takes effect **exactly once**: it commits with the stored
/// response, or not at all. After a crash or a panic nothing is left, and a repeat runs the handler
/// again. So any effect outside the transaction, such as an email, is at-least-once.
///
/// - The transaction commits whatever the response's status. To roll it back, mark the response
///   [`NoEffect`](crate::NoEffect).
/// - A failed statement aborts it. A 4xx response is then sent and not stored; any other becomes a
///   500 that invites a repeat. To go on after a failure, use `begin()` for a savepoint.
/// - A running handler holds one connection of the pool. It must not wait for a second one.
/// - A request without a key has no transaction, so [require](crate::IdempotencyLayer::require_key)
///   one.
///
/// ```no_run
/// use axum::{Extension, Router, http::StatusCode, routing::post};
/// use tower_http_idempotency::{IdempotencyLayer, PostgresStore, Transaction};
///
/// async fn pay(Extension(transaction): Extension<Transaction>, order: String) -> StatusCode {
///     let insert = async {
///         sqlx::query("INSERT INTO payments (order_id) VALUES ($1)")
///             .bind(order)
///             .execute(&mut *transaction.connection().await?)
///             .await
///     };
///     insert.await.map_or(StatusCode::INTERNAL_SERVER_ERROR, |_| StatusCode::CREATED)
/// }
///
/// # fn app(pool: sqlx::PgPool) -> Router {
/// let store = PostgresStore::new(pool).transactional();
/// Router::new()
///     .route("/payments", post(pay))
///     .layer(IdempotencyLayer::single_tenant(store).require_key(true))
/// # }
/// ```
#[derive(Clone)]
pub struct TransactionalStore {
    store: PostgresStore,
    open: Arc<Mutex<HashMap<Token, Transaction>>>,
}

/// A request extension: the transaction that holds the request's key. See [`TransactionalStore`].
#[derive(Clone)]
pub struct Transaction(Arc<AsyncMutex<Option<PgTransaction<'static>>>>);

impl Transaction {
    /// The connection that the transaction is open on. The layer commits; the handler must not.
    ///
    /// The lease cannot be renewed while the guard is held, so drop it before other slow work:
    /// PostgreSQL rolls back a transaction that is idle for a whole lease.
    ///
    /// # Errors
    ///
    /// Once the handler has answered, and the transaction has ended.
    pub async fn connection(&self) -> sqlx::Result<impl DerefMut<Target = PgConnection> + Send> {
        AsyncGuard::try_map(self.0.lock().await, |open| open.as_deref_mut()).map_err(|_| {
            sqlx::Error::InvalidArgument("the idempotency key's transaction has ended".into())
        })
    }
}

impl TransactionalStore {
    pub(super) fn new(store: PostgresStore) -> Self {
        let open = Arc::default();
        Self { store, open }
    }

    fn open(&self) -> MutexGuard<'_, HashMap<Token, Transaction>> {
        self.open.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Takes the transaction from the handler too, so a copy that it kept can write no more.
    async fn take(&self, claim: &Claim) -> Option<PgTransaction<'static>> {
        let transaction = self.open().remove(&claim.token)?;
        transaction.0.lock().await.take()
    }
}

/// The lease of a transaction: the server ends it if its process goes silent for this long.
fn idle_limit(lease: Duration) -> String {
    // Zero would mean no limit.
    let millis = lease.as_millis().clamp(1, i32::MAX as u128);
    format!("SET LOCAL idle_in_transaction_session_timeout = {millis}")
}

impl Store for TransactionalStore {
    const TRANSACTIONAL: bool = true;

    async fn claim(&self, claim: &Claim) -> Result<Claimed, StoreError> {
        let has_room = self.store.has_room_for_key(claim);
        let begin = AssertSqlSafe(format!("BEGIN; {}", idle_limit(claim.lease)));
        let begun = self.store.pool.begin_with(begin).await;
        let mut transaction = begun.map_err(StoreError::unavailable)?;
        let claimed = queries::claim(&mut *transaction, claim, has_room).await?;
        if let Claimed::Won = claimed {
            let transaction = Transaction(Arc::new(AsyncMutex::new(Some(transaction))));
            self.open().insert(claim.token, transaction);
        }
        Ok(claimed)
    }

    async fn renew(&self, claim: &Claim, lease: Duration) -> Result<bool, StoreError> {
        let Some(transaction) = self.open().get(&claim.token).cloned() else {
            return Ok(false);
        };
        // While the handler has the connection, its own statements keep the transaction alive.
        let Ok(mut open) = transaction.0.try_lock() else {
            return Ok(true);
        };
        let Some(connection) = open.as_deref_mut() else {
            return Ok(false);
        };
        let renewal = sqlx::raw_sql(AssertSqlSafe(idle_limit(lease)));
        let renewed = renewal.execute(connection).await;
        renewed.map(|_| true).map_err(StoreError::unavailable)
    }

    async fn complete(&self, claim: &Claim, outcome: Bytes) -> Result<bool, StoreError> {
        self.store.check_room_for(&outcome, claim)?;
        let Some(mut transaction) = self.take(claim).await else {
            return Ok(false);
        };
        // This fails in an aborted transaction, where COMMIT would roll back and report success.
        let stored =
            queries::update(&mut *transaction, claim, Duration::ZERO, Some(&outcome)).await;
        if let Ok(true) = stored {
            let committed = transaction.commit().await;
            committed.map_err(StoreError::unavailable)?;
        } else {
            // Waited for, so that an immediate repeat finds the key free. It cannot commit anyway.
            let _ = transaction.rollback().await;
        }
        stored
    }

    async fn release(&self, claim: &Claim) -> Result<(), StoreError> {
        match self.take(claim).await {
            Some(open) => open.rollback().await.map_err(StoreError::unavailable),
            None => Ok(()),
        }
    }

    fn lend(&self, claim: &Claim, extensions: &mut Extensions) {
        if let Some(transaction) = self.open().get(&claim.token) {
            extensions.insert(transaction.clone());
        }
    }
}

impl fmt::Debug for TransactionalStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_tuple("TransactionalStore").field(&self.store)).finish()
    }
}

impl fmt::Debug for Transaction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transaction").finish_non_exhaustive()
    }
}
