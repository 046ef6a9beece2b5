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
    sealed BLOB,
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
    lines BLOB NOT NULL,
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
) WITHOUT ROWID;

-- The first and last batch with a record from each hour since 1970.
CREATE TABLE hours (
    org TEXT NOT NULL,
    hour BIGINT NOT NULL,
    lowest BIGINT NOT NULL,
    highest BIGINT NOT NULL,
    PRIMARY KEY (org, hour)
) WITHOUT ROWID;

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
) WITHOUT ROWID;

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
    sealed BLOB,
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
