-- Times are milliseconds since 1970. `format` is the version of the JSON or lines beside it.
-- `number` is the change that made the row, and is what lists are ordered by.

CREATE TABLE installation (
    only_row BIGINT PRIMARY KEY CHECK (only_row = 1),
    -- Every change locks this row and takes the next number, so numbers have no gaps.
    last_change BIGINT NOT NULL,
    master_key_id TEXT,
    -- During a rotation, the key that values are being moved from.
    former_key_id TEXT,
    -- The key of fingerprints, which stay the same through a rotation.
    sealed BYTEA
);
INSERT INTO installation (only_row, last_change) VALUES (1, 0);

-- What replicas follow. It names what changed, and outlives it.
CREATE TABLE changes (
    number BIGINT PRIMARY KEY,
    org TEXT NOT NULL,
    subject TEXT NOT NULL,
    id TEXT,
    at BIGINT NOT NULL
);

-- A change's audit record, committed with it and held here until the trail has it.
CREATE TABLE outbox (
    number BIGINT PRIMARY KEY,
    id TEXT NOT NULL,
    org TEXT NOT NULL,
    terms TEXT NOT NULL,
    at BIGINT NOT NULL,
    format BIGINT NOT NULL,
    line BYTEA NOT NULL
);

CREATE TABLE orgs (
    id TEXT PRIMARY KEY,
    number BIGINT NOT NULL UNIQUE,
    name TEXT NOT NULL,
    lower_name TEXT NOT NULL UNIQUE,
    format BIGINT NOT NULL,
    standing TEXT NOT NULL,
    created_at BIGINT NOT NULL
);

CREATE TABLE authorities (
    id TEXT PRIMARY KEY,
    org TEXT NOT NULL REFERENCES orgs ON DELETE CASCADE,
    number BIGINT NOT NULL,
    pem TEXT NOT NULL,
    sealed BYTEA NOT NULL,
    created_at BIGINT NOT NULL,
    starts_at BIGINT
);
CREATE INDEX authorities_by_org ON authorities (org, number);

CREATE TABLE api_keys (
    id TEXT PRIMARY KEY,
    org TEXT NOT NULL REFERENCES orgs ON DELETE CASCADE,
    -- Counted within the organisation, since it is shown as a cursor.
    number BIGINT NOT NULL,
    name TEXT NOT NULL,
    role TEXT NOT NULL,
    hash BYTEA NOT NULL UNIQUE,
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

CREATE TABLE lists (
    org TEXT NOT NULL REFERENCES orgs ON DELETE CASCADE,
    name TEXT NOT NULL,
    number BIGINT NOT NULL,
    size BIGINT NOT NULL,
    format BIGINT NOT NULL,
    rules TEXT NOT NULL,
    PRIMARY KEY (org, name)
);

CREATE TABLE secrets (
    org TEXT NOT NULL REFERENCES orgs ON DELETE CASCADE,
    name TEXT NOT NULL,
    number BIGINT NOT NULL,
    format BIGINT NOT NULL,
    binding TEXT NOT NULL,
    -- NULL once deleted. The binding stays, so that sessions which hold the grant are refused.
    sealed BYTEA,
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
    -- The one that its sandbox was told to trust. It may have been removed since.
    authority TEXT NOT NULL,
    sandbox_hash BYTEA NOT NULL,
    worker_hash BYTEA NOT NULL UNIQUE,
    created_at BIGINT NOT NULL,
    active_at BIGINT NOT NULL,
    ended_at BIGINT,
    requests BIGINT NOT NULL DEFAULT 0,
    calls BIGINT NOT NULL DEFAULT 0,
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

CREATE TABLE connectors (
    -- A connector whose client, tenant or address changes gets a new id, and so loses its connections.
    id TEXT PRIMARY KEY,
    org TEXT NOT NULL REFERENCES orgs ON DELETE CASCADE,
    name TEXT NOT NULL,
    format BIGINT NOT NULL,
    spec TEXT NOT NULL,
    sealed BYTEA,
    consented_at BIGINT,
    updated_at BIGINT NOT NULL,
    -- An MCP server's authorization server, and our client there.
    issuer TEXT,
    registration BYTEA,
    -- Its tools' definitions and reviews, and the change that last wrote them.
    catalogue TEXT,
    catalogue_size BIGINT NOT NULL DEFAULT 0,
    catalogue_number BIGINT NOT NULL DEFAULT 0,
    UNIQUE (org, name)
);

CREATE TABLE connections (
    id TEXT PRIMARY KEY,
    org TEXT NOT NULL,
    connector TEXT NOT NULL REFERENCES connectors ON DELETE CASCADE,
    -- `person:ID` or `agent:ID`.
    actor TEXT NOT NULL,
    -- The change that last wrote all but its tokens.
    number BIGINT NOT NULL,
    format BIGINT NOT NULL,
    account TEXT NOT NULL,
    account_key TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    lost_at BIGINT,
    sealed BYTEA NOT NULL,
    -- Counts writes of `sealed`, so that an older token never replaces a newer.
    version BIGINT NOT NULL,
    refresher TEXT,
    refresher_until BIGINT,
    UNIQUE (connector, actor)
);
CREATE INDEX connections_by_actor ON connections (org, actor);
CREATE INDEX connections_by_account ON connections (account_key);

-- OAuth flows that have been begun, by the hash of their `state`.
CREATE TABLE sign_ins (
    hash BYTEA PRIMARY KEY,
    org TEXT NOT NULL,
    connector TEXT NOT NULL REFERENCES connectors ON DELETE CASCADE,
    -- Who alone can finish it.
    starter TEXT NOT NULL,
    sealed BYTEA NOT NULL,
    expires_at BIGINT NOT NULL
);
CREATE INDEX sign_ins_by_starter ON sign_ins (org, starter);

CREATE TABLE person_tokens (
    hash BYTEA PRIMARY KEY,
    person TEXT NOT NULL,
    -- Revoking the key that vouched for a person revokes their tokens.
    voucher TEXT NOT NULL REFERENCES api_keys ON DELETE CASCADE,
    expires_at BIGINT NOT NULL
);
CREATE INDEX person_tokens_by_voucher ON person_tokens (voucher);

-- One-time links to the console, and the browsers that are signed in to it.
CREATE TABLE passes (
    hash BYTEA PRIMARY KEY,
    org TEXT NOT NULL REFERENCES orgs ON DELETE CASCADE,
    name TEXT NOT NULL,
    voucher TEXT REFERENCES api_keys ON DELETE CASCADE,
    format BIGINT NOT NULL,
    holder TEXT NOT NULL,
    -- Where a link leads. NULL for a browser.
    page TEXT,
    expires_at BIGINT NOT NULL
);
CREATE INDEX passes_by_name ON passes (org, name);
CREATE INDEX passes_by_voucher ON passes (voucher);

CREATE TABLE calls (
    id TEXT PRIMARY KEY,
    org TEXT NOT NULL REFERENCES orgs ON DELETE CASCADE,
    session TEXT NOT NULL REFERENCES sessions ON DELETE CASCADE,
    -- Who was asked to approve it, and its place among all that they have been asked.
    number BIGINT,
    person TEXT,
    -- Its id, or the connector's where the credential is the organisation's.
    connection TEXT,
    key_hash BYTEA,
    request_hash BYTEA,
    -- Until then, an MCP request with this fingerprint gets this call and makes none.
    fingerprint BYTEA,
    repeats_until BIGINT,
    told_at BIGINT,
    status TEXT NOT NULL,
    format BIGINT NOT NULL,
    progress TEXT NOT NULL,
    frozen BYTEA,
    ending BYTEA,
    size BIGINT NOT NULL,
    created_at BIGINT NOT NULL,
    -- When its card expires, its runner's lease lapses or its content is deleted, by its status.
    due_at BIGINT,
    UNIQUE (session, key_hash)
);
CREATE INDEX calls_by_due ON calls (due_at) WHERE due_at IS NOT NULL;
CREATE INDEX calls_by_fingerprint ON calls (session, fingerprint) WHERE repeats_until IS NOT NULL;
CREATE INDEX calls_by_status ON calls (org, status, session);
CREATE INDEX calls_by_person ON calls (org, person, number) WHERE person IS NOT NULL;

CREATE TABLE files (
    handle TEXT PRIMARY KEY,
    org TEXT NOT NULL REFERENCES orgs ON DELETE CASCADE,
    session TEXT NOT NULL REFERENCES sessions ON DELETE CASCADE,
    size BIGINT NOT NULL,
    -- Its name, type, size and hash. NULL until all of it has come.
    sealed BYTEA,
    expires_at BIGINT NOT NULL
);
CREATE INDEX files_by_session ON files (session);
CREATE INDEX files_by_expiry ON files (expires_at);

CREATE TABLE file_chunks (
    handle TEXT NOT NULL REFERENCES files ON DELETE CASCADE,
    number BIGINT NOT NULL,
    sealed BYTEA NOT NULL,
    PRIMARY KEY (handle, number)
);

-- The sum of the sizes of an organisation's calls and files.
CREATE TABLE stored_data (
    org TEXT PRIMARY KEY REFERENCES orgs ON DELETE CASCADE,
    bytes BIGINT NOT NULL
);

CREATE TABLE webhooks (
    -- One whose URL changes gets a new id and secret, and so none of what was meant for the old.
    id TEXT PRIMARY KEY,
    org TEXT NOT NULL REFERENCES orgs ON DELETE CASCADE,
    name TEXT NOT NULL,
    format BIGINT NOT NULL,
    spec TEXT NOT NULL,
    sealed BYTEA NOT NULL,
    updated_at BIGINT NOT NULL,
    UNIQUE (org, name)
);

-- What each actor has used on each day since 1970, in UTC.
CREATE TABLE daily_usage (
    org TEXT NOT NULL REFERENCES orgs ON DELETE CASCADE,
    day BIGINT NOT NULL,
    actor TEXT NOT NULL,
    requests BIGINT NOT NULL,
    calls BIGINT NOT NULL,
    bytes_up BIGINT NOT NULL,
    bytes_down BIGINT NOT NULL,
    PRIMARY KEY (org, day, actor)
);

-- One row for each organisation. Whatever writes its trail locks this first, so a reader that has
-- seen a batch has seen all before it. `last`, `last_indexed`, `signed` and `watched` are batch numbers.
CREATE TABLE chains (
    org TEXT PRIMARY KEY,
    last BIGINT NOT NULL DEFAULT 0,
    bytes BIGINT NOT NULL DEFAULT 0,
    -- Later batches, of which there are only a few small ones, are not yet in batch_terms.
    last_indexed BIGINT NOT NULL DEFAULT 0,
    signed BIGINT NOT NULL DEFAULT 0,
    -- The signing key, and where the chain begins and ends. `version` counts its writes.
    sealed BYTEA,
    version BIGINT NOT NULL DEFAULT 0,
    watched BIGINT NOT NULL DEFAULT 0,
    -- What the organisation usually uploads.
    baseline TEXT
);

-- One organisation's records, one JSON object a line. `number` counts from 1 in each organisation.
CREATE TABLE batches (
    org TEXT NOT NULL,
    number BIGINT NOT NULL,
    -- Chosen by the writer, so that a commit is safe to repeat.
    id TEXT NOT NULL UNIQUE,
    format BIGINT NOT NULL,
    first_at BIGINT NOT NULL,
    last_at BIGINT NOT NULL,
    -- Its rows in batch_terms, one a line.
    terms TEXT NOT NULL,
    lines BYTEA NOT NULL,
    PRIMARY KEY (org, number)
);

-- Which batches may hold a match for a filter, each with its earliest and latest time.
CREATE TABLE batch_terms (
    org TEXT NOT NULL,
    term TEXT NOT NULL,
    number BIGINT NOT NULL,
    first_at BIGINT NOT NULL,
    last_at BIGINT NOT NULL,
    PRIMARY KEY (org, term, number)
);

-- The first and last batch with a record from each hour since 1970.
CREATE TABLE hours (
    org TEXT NOT NULL,
    hour BIGINT NOT NULL,
    lowest BIGINT NOT NULL,
    highest BIGINT NOT NULL,
    PRIMARY KEY (org, hour)
);

-- A signed line that covers every record up to the end of `batch`.
CREATE TABLE checkpoints (
    org TEXT NOT NULL,
    batch BIGINT NOT NULL,
    line TEXT NOT NULL,
    PRIMARY KEY (org, batch)
);

-- What the watched records add up to, for each host and for each actor.
CREATE TABLE totals (
    org TEXT NOT NULL,
    dimension TEXT NOT NULL,
    hour BIGINT NOT NULL,
    name TEXT NOT NULL,
    requests BIGINT NOT NULL,
    calls BIGINT NOT NULL,
    refusals BIGINT NOT NULL,
    bytes_up BIGINT NOT NULL,
    bytes_down BIGINT NOT NULL,
    PRIMARY KEY (org, dimension, hour, name)
);

CREATE TABLE alerts (
    id TEXT PRIMARY KEY,
    org TEXT NOT NULL,
    -- Counted within the organisation.
    number BIGINT NOT NULL,
    -- What has the same subject joins this alert. NULL once it is acknowledged.
    subject TEXT,
    format BIGINT NOT NULL,
    alert TEXT NOT NULL,
    last_at BIGINT NOT NULL,
    UNIQUE (org, number)
);
CREATE INDEX alerts_by_subject ON alerts (org, subject, number) WHERE subject IS NOT NULL;

CREATE TABLE deliveries (
    id TEXT PRIMARY KEY,
    org TEXT NOT NULL,
    -- A webhook's id, `operator` or `stdout`.
    endpoint TEXT NOT NULL,
    -- Counted for the organisation and endpoint.
    number BIGINT NOT NULL,
    event TEXT NOT NULL,
    -- Its body and when it is next tried. Both are NULL once it is delivered or given up.
    sealed BYTEA,
    due_at BIGINT,
    attempts BIGINT NOT NULL DEFAULT 0,
    -- Why the last attempt failed.
    failure TEXT,
    created_at BIGINT NOT NULL,
    UNIQUE (org, endpoint, number)
);
CREATE INDEX deliveries_waiting ON deliveries (endpoint, org, due_at) WHERE due_at IS NOT NULL;

-- The last batch that has been queued for an endpoint which takes every record.
CREATE TABLE streams (
    endpoint TEXT NOT NULL,
    org TEXT NOT NULL,
    queued BIGINT NOT NULL,
    PRIMARY KEY (endpoint, org)
);

-- Each running replica's lease. It stands beside the trail, so that a crash loses the same end of both.
CREATE TABLE replicas (
    id TEXT PRIMARY KEY,
    -- Counts renewals. No replica reads another's clock to tell whether it is alive.
    beat BIGINT NOT NULL,
    -- The last change that it has applied.
    applied BIGINT NOT NULL,
    -- The ids of the master keys that it holds. It seals with the first.
    master_keys TEXT NOT NULL,
    -- What it had recorded before this is committed.
    written_at BIGINT NOT NULL
);
