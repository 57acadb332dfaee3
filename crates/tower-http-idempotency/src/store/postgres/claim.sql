-- A replay writes and locks nothing. Under `serializable`, even the read would make unrelated
-- transactions conflict, so transactional mode reads beforehand, and turns this one off with $10.
--
-- $1 id, $2 scope, $3 fingerprint and metadata, $4 token, $5 the token it replaces, $6 lease,
-- $7 retention, $8 whether there is room, $9 a number made from the table and the id.
WITH found AS (
    SELECT fingerprint, token, leased_until > statement_timestamp() AS leased, outcome
    FROM {table}
    WHERE $10 AND id = $1
      AND expires_at > statement_timestamp()
      AND (token = $5 AND outcome IS NULL AND leased_until <= statement_timestamp()) IS NOT TRUE
), won AS (
    INSERT INTO {table} AS held (id, scope, fingerprint, token, leased_until, expires_at)
    SELECT $1, $2, $3, $4, statement_timestamp() + $6, statement_timestamp() + $6 + $7
    -- The lock decides nothing: it only saves a duplicate from waiting on the unique index for as
    -- long as the first transaction lasts.
    WHERE CASE WHEN $8 AND NOT EXISTS (SELECT FROM found) THEN pg_try_advisory_xact_lock($9) END
    ON CONFLICT (id) DO UPDATE
    SET fingerprint = excluded.fingerprint, token = excluded.token, outcome = NULL,
        leased_until = excluded.leased_until, expires_at = excluded.expires_at
    -- Asked again, since the row may have changed after `found` was read.
    WHERE held.expires_at <= statement_timestamp()
       OR (held.token = $5 AND held.outcome IS NULL AND held.leased_until <= statement_timestamp())
    RETURNING {session}
)
SELECT won.*, found.* FROM (SELECT) AS one_row LEFT JOIN won ON true LEFT JOIN found ON true
