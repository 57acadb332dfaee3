//! The transaction that a handler borrows, and its two ends.

use std::fmt;
use std::ops::DerefMut;
use std::sync::Arc;
use std::time::Duration;

use sqlx::{AssertSqlSafe, Connection, PgConnection, PgTransaction};
use tokio::sync::{Mutex, MutexGuard};
use tokio::time::timeout;

use super::pools::Pools;
use super::queries::{self, Session};
use super::table::TableName;
use crate::store::{Claim, EndedEarly};

/// A rollback that takes longer is waiting behind a statement of the handler's.
const ROLLBACK_TIME: Duration = Duration::from_secs(1);

/// A request extension: the transaction that holds the request's key. See
/// [`TransactionalStore`](crate::TransactionalStore).
#[derive(Clone)]
pub struct Transaction(Arc<Inner>);

struct Inner {
    /// Taken at the end, so that a clone which the handler kept can write no more.
    open: Mutex<Option<PgTransaction<'static>>>,
    /// As it was before the handler.
    session: Session,
    ended_early: EndedEarly,
}

impl Inner {
    async fn roll_back(&self) {
        let mut open = self.open.lock().await;
        let Some(mut transaction) = open.take() else {
            return;
        };
        if !transaction.is_in_transaction() {
            self.note_early_end();
            // sqlx has only queued its `ROLLBACK`, perhaps behind statements that fail.
            while let Err(sqlx::Error::Database(_)) = transaction.ping().await {}
        } else if let Ok(Some(session)) = Session::read(&mut transaction).await {
            if session.transaction_id != self.session.transaction_id {
                self.note_early_end();
            }
        }
        // A connection on which this fails is closed, which rolls back too.
        let _ = transaction.rollback().await;
    }

    fn note_early_end(&self) {
        if self.ended_early.0.set(()).is_ok() {
            tracing::error!(
                "a handler's transaction was ended by its own SQL, or by a `begin()` that failed \
                 or was cancelled, so its outcome is unknown"
            );
        }
    }
}

impl Transaction {
    /// The connection that the transaction is open on. The layer commits; the handler must not.
    ///
    /// The lease cannot be renewed while the guard is held, so drop it before other slow work:
    /// PostgreSQL rolls back a transaction that is idle for a whole lease.
    ///
    /// # Errors
    ///
    /// Once the transaction has ended: after the handler has answered, or after a `begin()` that
    /// failed or was cancelled. sqlx then rolls back **the whole transaction**, and each later
    /// statement on a guard that is still held commits by itself.
    pub async fn connection(&self) -> sqlx::Result<impl DerefMut<Target = PgConnection> + Send> {
        let open = MutexGuard::try_map(self.0.open.lock().await, |open| {
            open.as_deref_mut().filter(|open| open.is_in_transaction())
        });
        open.map_err(|_| {
            sqlx::Error::InvalidArgument("the idempotency key's transaction has ended".into())
        })
    }

    pub(super) fn new(transaction: PgTransaction<'static>, session: Session) -> Self {
        Self(Arc::new(Inner {
            open: Mutex::new(Some(transaction)),
            session,
            ended_early: EndedEarly::default(),
        }))
    }

    /// Known only once the transaction has been rolled back.
    pub(super) fn ended_early(&self) -> &EndedEarly {
        &self.0.ended_early
    }

    /// `false` if the transaction has ended.
    pub(super) async fn renew(&self, lease: Duration) -> sqlx::Result<bool> {
        // While the handler has the connection, its own statements keep the transaction alive.
        let Ok(mut open) = self.0.open.try_lock() else {
            return Ok(true);
        };
        let Some(connection) = open.as_deref_mut() else {
            return Ok(false);
        };
        let renewal = sqlx::raw_sql(AssertSqlSafe(idle_limit(lease)));
        renewal.execute(connection).await.map(|_| true)
    }

    /// Stores the outcome and commits. After anything but `Ok(true)`, it must be rolled back.
    pub(super) async fn commit(
        &self,
        table: &TableName,
        claim: &Claim,
        outcome: &[u8],
    ) -> sqlx::Result<bool> {
        let mut open = self.0.open.lock().await;
        let Some(connection) = open.as_deref_mut() else {
            return Ok(false);
        };
        // This fails in an aborted transaction, where COMMIT would roll back and report success.
        let handlers = Session::read(connection).await?;
        let ours = &self.0.session;
        // With another ID, the handler has ended the transaction itself.
        let Some(handlers) =
            handlers.filter(|session| session.transaction_id == ours.transaction_id)
        else {
            return Ok(false);
        };
        if handlers != *ours {
            ours.restore(connection).await?;
        }
        if !queries::complete_in_transaction(connection, table, claim, outcome).await? {
            return Ok(false);
        }
        // Deferred triggers run at the commit, and expect the handler's role and search path.
        if handlers != *ours {
            handlers.restore(connection).await?;
        }
        match open.take() {
            Some(transaction) => transaction.commit().await.map(|()| true),
            None => Ok(false),
        }
    }

    /// Ends the transaction, even if the handler has left a statement running, or a task that holds
    /// the connection.
    pub(super) async fn roll_back(self, pools: Arc<Pools>) -> sqlx::Result<()> {
        let inner = Arc::clone(&self.0);
        let mut rollback = tokio::spawn(async move { inner.roll_back().await });
        if timeout(ROLLBACK_TIME, &mut rollback).await.is_err() {
            // Found by the transaction, since behind a pooler the process may serve others by now.
            let terminate = sqlx::query(
                "SELECT pg_terminate_backend(pid) FROM pg_stat_activity
                 WHERE backend_xid::text = ($1 % 4294967296)::text",
            );
            terminate
                .bind(self.0.session.transaction_id)
                .execute(pools.leases())
                .await?;
            let _ = timeout(ROLLBACK_TIME, rollback).await;
        }
        Ok(())
    }
}

/// The lease of a transaction: the server ends it if its process goes silent for this long.
pub(super) fn idle_limit(lease: Duration) -> String {
    // Zero would mean no limit.
    let millis = lease.as_millis().clamp(1, i32::MAX as u128);
    format!("SET LOCAL idle_in_transaction_session_timeout = {millis}")
}

impl fmt::Debug for Transaction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transaction").finish_non_exhaustive()
    }
}
