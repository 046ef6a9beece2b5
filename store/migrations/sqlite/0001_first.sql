-- Times are milliseconds since 1970. `format` is the version of the JSON or lines beside it.
-- `number` is the change that made the row, and is what lists are ordered by.

CREATE TABLE installation (
    only_row INTEGER PRIMARY KEY CHECK (only_row = 1),
    -- Every change locks this row and takes the next number, so numbers have no gaps.
    last_change BIGINT NOT NULL,
    master_key_id TEXT
);
INSERT INTO installation (only_row, last_change) VALUES (1, 0);

-- What replicas follow. It names what changed, and outlives it.
CREATE TABLE changes (
    number BIGINT PRIMARY KEY,
    org TEXT NOT NULL,
    subject TEXT NOT NULL,
    session TEXT,
    at BIGINT NOT NULL
);

-- A change's audit record, committed with it and held here until the trail has it.
CREATE TABLE outbox (
    number BIGINT PRIMARY KEY,
    id TEXT NOT NULL,
    org TEXT NOT NULL,
    session TEXT,
    at BIGINT NOT NULL,
    format BIGINT NOT NULL,
    line BLOB NOT NULL
);

CREATE TABLE orgs (
    id TEXT PRIMARY KEY,
    number BIGINT NOT NULL UNIQUE,
    name TEXT NOT NULL,
    lower_name TEXT NOT NULL UNIQUE,
    format BIGINT NOT NULL,
    standing TEXT NOT NULL,
    ca_pem TEXT NOT NULL,
    ca_key BLOB NOT NULL,
    created_at BIGINT NOT NULL
);

CREATE TABLE api_keys (
    id TEXT PRIMARY KEY,
    org TEXT NOT NULL REFERENCES orgs ON DELETE CASCADE,
    -- Counted within the organisation, since it is shown as a cursor.
    number BIGINT NOT NULL,
    name TEXT NOT NULL,
    role TEXT NOT NULL,
    hash BLOB NOT NULL UNIQUE,
    created_at BIGINT NOT NULL,
    expires_at BIGINT
);
CREATE INDEX api_keys_by_org ON api_keys (org, number);

CREATE TABLE policies (
    org TEXT NOT NULL REFERENCES orgs ON DELETE CASCADE,
    version BIGINT NOT NULL,
    format BIGINT NOT NULL,
    document TEXT NOT NULL,
    author TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    PRIMARY KEY (org, version)
);

CREATE TABLE secrets (
    org TEXT NOT NULL REFERENCES orgs ON DELETE CASCADE,
    name TEXT NOT NULL,
    number BIGINT NOT NULL,
    format BIGINT NOT NULL,
    binding TEXT NOT NULL,
    -- NULL once deleted. The binding stays, so that sessions which hold the grant are refused.
    sealed BLOB,
    updated_at BIGINT NOT NULL,
    PRIMARY KEY (org, name)
);

CREATE TABLE sessions (
    id TEXT PRIMARY KEY,
    org TEXT NOT NULL REFERENCES orgs ON DELETE CASCADE,
    number BIGINT NOT NULL,
    state TEXT NOT NULL,
    format BIGINT NOT NULL,
    spec TEXT NOT NULL,
    sandbox_hash BLOB NOT NULL,
    worker_hash BLOB NOT NULL UNIQUE,
    created_at BIGINT NOT NULL,
    active_at BIGINT NOT NULL,
    ended_at BIGINT,
    requests BIGINT NOT NULL DEFAULT 0,
    bytes_up BIGINT NOT NULL DEFAULT 0,
    bytes_down BIGINT NOT NULL DEFAULT 0
);
CREATE INDEX sessions_by_org ON sessions (org, number);
CREATE INDEX sessions_by_state ON sessions (org, state, number);
CREATE INDEX sessions_by_end ON sessions (ended_at) WHERE ended_at IS NOT NULL;

CREATE TABLE addresses (
    ip TEXT PRIMARY KEY,
    org TEXT NOT NULL,
    session TEXT NOT NULL REFERENCES sessions ON DELETE CASCADE,
    expires_at BIGINT
);
CREATE INDEX addresses_by_session ON addresses (session);
