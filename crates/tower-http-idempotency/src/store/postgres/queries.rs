//! The statements on one record, for a pool or a transaction.

use std::time::Duration;

use bytes::Bytes;
use sqlx::PgExecutor;
use sqlx::postgres::types::PgInterval;

use crate::store::{Claim, Claimed, Record, State, StoreError};

/// Whether the claim won, then the fingerprint, token, lease and outcome of a record in its way.
type Row = (bool, Column, Column, Option<bool>, Column);
type Column = Option<Vec<u8>>;

pub(super) async fn claim(
    db: impl PgExecutor<'_>,
    claim: &Claim,
    has_room: bool,
) -> Result<Claimed, StoreError> {
    let lock = i64::from_be_bytes(std::array::from_fn(|i| claim.id[i]));
    let row: Row = sqlx::query_as(include_str!("claim.sql"))
        .bind(claim.id)
        .bind(claim.scope)
        .bind(claim.fingerprint)
        .bind(claim.token)
        .bind(claim.replaces)
        .bind(interval(claim.lease))
        .bind(interval(claim.retention))
        .bind(has_room)
        .bind(lock)
        .fetch_one(db)
        .await
        .map_err(StoreError::unavailable)?;
    match row {
        (true, ..) => Ok(Claimed::Won),
        (_, Some(fingerprint), Some(token), Some(leased), outcome) => {
            let state = State::new(outcome.map(Bytes::from), leased);
            Record::from_bytes(&fingerprint, &token, state).map(Claimed::Held)
        }
        _ if has_room => Ok(Claimed::Contended),
        _ => Err(StoreError::Full),
    }
}

/// Sets the lease and the outcome of a record that `claim` still owns.
///
/// Expiry does not matter here: no one has taken the row, and a transaction may outlast it.
pub(super) async fn update(
    db: impl PgExecutor<'_>,
    claim: &Claim,
    lease: Duration,
    outcome: Option<&[u8]>,
) -> Result<bool, StoreError> {
    let update = sqlx::query(
        "UPDATE idempotency_keys
         SET leased_until = statement_timestamp() + $3,
             expires_at = statement_timestamp() + $3 + $4,
             outcome = $5
         WHERE id = $1 AND token = $2 AND outcome IS NULL",
    )
    .bind(claim.id)
    .bind(claim.token)
    .bind(interval(lease))
    .bind(interval(claim.retention))
    .bind(outcome);
    let done = update.execute(db).await.map_err(StoreError::unavailable)?;
    Ok(done.rows_affected() == 1)
}

pub(super) async fn release(db: impl PgExecutor<'_>, claim: &Claim) -> Result<(), StoreError> {
    sqlx::query("DELETE FROM idempotency_keys WHERE id = $1 AND token = $2 AND outcome IS NULL")
        .bind(claim.id)
        .bind(claim.token)
        .execute(db)
        .await
        .map_err(StoreError::unavailable)?;
    Ok(())
}

/// sqlx refuses a `Duration` that has nanoseconds. Ten years of microseconds fit with ease.
fn interval(duration: Duration) -> PgInterval {
    PgInterval {
        months: 0,
        days: 0,
        microseconds: duration.as_micros() as i64,
    }
}
