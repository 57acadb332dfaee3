CREATE TABLE idempotency_keys (
    -- A digest of the scope and the key. Its uniqueness decides which request runs.
    id           bytea PRIMARY KEY,
    -- A digest of the caller's identity. Null for a single tenant.
    scope        bytea,
    -- The format version, a digest of the request, then its time, route and request ID.
    fingerprint  bytea NOT NULL,
    token        bytea NOT NULL,
    leased_until timestamptz NOT NULL,
    expires_at   timestamptz NOT NULL,
    -- The format version, then the response. Null until the handler has answered.
    outcome      bytea
);

CREATE INDEX idempotency_keys_expires_at ON idempotency_keys (expires_at);
