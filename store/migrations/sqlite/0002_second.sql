-- Digests of the cookies that secrets' hosts have set for a session, as each replica has seen them.
CREATE TABLE cookies (
    session TEXT NOT NULL REFERENCES sessions ON DELETE CASCADE,
    replica TEXT NOT NULL,
    digests BLOB NOT NULL,
    PRIMARY KEY (session, replica)
);
