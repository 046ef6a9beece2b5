-- Digests of the cookies that secrets' hosts have set for a session, as each replica has seen them.
CREATE TABLE cookies (
    session TEXT NOT NULL REFERENCES sessions ON DELETE CASCADE,
    -- One copy of the session in a replica's memory.
    holder TEXT NOT NULL,
    digests BYTEA NOT NULL,
    PRIMARY KEY (session, holder)
);

-- The console's forms that have been sent, so that sending one again gives the first answer and does nothing.
CREATE TABLE submissions (
    -- A keyed hash of all that was sent.
    hash BYTEA PRIMARY KEY,
    -- Stands for the sign-in that sent it.
    sender TEXT NOT NULL,
    sent_at BIGINT NOT NULL,
    -- NULL while it is being carried out.
    answered_at BIGINT,
    -- The answer. NULL again once that has been erased.
    sealed BYTEA
);
CREATE INDEX submissions_by_sender ON submissions (sender, sent_at);

-- How often sandboxes were turned away from a place in each hour of the last week, for the causes that a rule can end.
CREATE TABLE refused_targets (
    org TEXT NOT NULL,
    hour BIGINT NOT NULL,
    host TEXT NOT NULL,
    port BIGINT NOT NULL,
    code TEXT NOT NULL,
    count BIGINT NOT NULL,
    -- These three are of the latest.
    last_at BIGINT NOT NULL,
    actor TEXT NOT NULL,
    session TEXT NOT NULL,
    PRIMARY KEY (org, hour, host, port, code)
);

-- 1 for a list of what to block, which cannot be used to allow.
ALTER TABLE lists ADD COLUMN deny_only BIGINT NOT NULL DEFAULT 0;

-- The tokens that have been minted for a secret, which all replicas share.
CREATE TABLE minted_tokens (
    org TEXT NOT NULL,
    name TEXT NOT NULL,
    -- The change that last wrote the tokens, or 0 before the first mint.
    number BIGINT NOT NULL,
    sealed BYTEA,
    -- One replica has the sole right to mint until this time.
    leased_until BIGINT NOT NULL,
    PRIMARY KEY (org, name),
    FOREIGN KEY (org, name) REFERENCES secrets ON DELETE CASCADE
);

-- The packages that a session has asked an index for, and that are not known to exist.
CREATE TABLE missing_packages (
    session TEXT NOT NULL REFERENCES sessions ON DELETE CASCADE,
    -- The kind of index and the name, as in python:numpy.
    name TEXT NOT NULL,
    PRIMARY KEY (session, name)
);

-- The new name stops the replicas of format 1, which would pass over entries that commit out of order.
ALTER TABLE changes RENAME TO change_log;

-- When the janitor next looks whether the session is to rest or end. NULL once it has ended. A change that may bring
-- that time forward writes its own number, negated, so that a janitor who has read the row earlier does not undo it.
ALTER TABLE sessions ADD COLUMN due_at BIGINT;
UPDATE sessions SET due_at = 0 WHERE ended_at IS NULL;
CREATE INDEX sessions_by_due ON sessions (due_at) WHERE due_at IS NOT NULL;

-- A change takes its numbers from these, so that changes share no lock. `installation.last_change` now numbers only
-- the organisations.
CREATE SEQUENCE row_numbers;
CREATE SEQUENCE log_numbers;
SELECT setval('row_numbers', last_change + 1, false), setval('log_numbers', last_change + 1, false) FROM installation;

-- A row of the index stands for the batch `number`, and for this many batches before it.
ALTER TABLE batch_terms ADD COLUMN span BIGINT NOT NULL DEFAULT 0;
-- Without a default, a replica of format 1 cannot index, and so cannot pass over the terms of packed batches.
ALTER TABLE batch_terms ALTER COLUMN span DROP DEFAULT;

-- These rows are rewritten all the time. With room on their own page, that touches no index.
ALTER TABLE chains SET (fillfactor = 50);
ALTER TABLE totals SET (fillfactor = 85);
