-- Every append locks this row, so a reader that has seen a batch has seen all before it.
CREATE TABLE trail (
    only_row INTEGER PRIMARY KEY CHECK (only_row = 1),
    appends BIGINT NOT NULL
);
INSERT INTO trail (only_row, appends) VALUES (1, 0);

-- One organisation's records, one JSON object a line. `number` counts from 1 in each organisation.
CREATE TABLE batches (
    org TEXT NOT NULL,
    number BIGINT NOT NULL,
    -- Chosen by the writer, so that a commit is safe to repeat.
    id TEXT NOT NULL UNIQUE,
    format BIGINT NOT NULL,
    first_at BIGINT NOT NULL,
    last_at BIGINT NOT NULL,
    records BIGINT NOT NULL,
    lines BLOB NOT NULL,
    PRIMARY KEY (org, number)
);
CREATE INDEX batches_by_time ON batches (org, last_at, number);

-- Which batches mention a session or a host, or hold a refusal.
CREATE TABLE batch_terms (
    org TEXT NOT NULL,
    term TEXT NOT NULL,
    number BIGINT NOT NULL,
    PRIMARY KEY (org, term, number)
) WITHOUT ROWID;
