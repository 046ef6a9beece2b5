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
) WITHOUT ROWID;

-- A row of the index stands for the batch `number`, and for this many batches before it.
ALTER TABLE batch_terms ADD COLUMN span BIGINT NOT NULL DEFAULT 0;
