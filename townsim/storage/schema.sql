CREATE TABLE settings (
    name TEXT PRIMARY KEY,
    value TEXT NOT NULL
);

CREATE TABLE sources (
    entry INTEGER NOT NULL,
    module TEXT NOT NULL,
    path TEXT NOT NULL,
    text TEXT NOT NULL,
    PRIMARY KEY (entry, module)
);

CREATE TABLE entry_rows (
    number INTEGER PRIMARY KEY,
    tick INTEGER NOT NULL,
    kind TEXT NOT NULL,
    author TEXT NOT NULL,
    cell INTEGER,
    text TEXT NOT NULL,
    output TEXT NOT NULL,
    error TEXT,
    effects TEXT,
    outcome BLOB NOT NULL,
    message BLOB NOT NULL
);
-- Quoted, as SQLite writes the name when a migration renames the table.
CREATE INDEX definitions ON "entry_rows" (number) WHERE kind = 'Define';
CREATE INDEX segments ON "entry_rows" (cell) WHERE cell IS NOT NULL;

CREATE TABLE pieces (
    id INTEGER PRIMARY KEY,
    entry INTEGER NOT NULL,
    data NOT NULL
);

CREATE TABLE calls_out (
    entry INTEGER NOT NULL,
    position INTEGER NOT NULL,
    call TEXT NOT NULL,
    error TEXT,
    result BLOB,
    PRIMARY KEY (entry, position)
);

CREATE TABLE images (
    digest TEXT PRIMARY KEY,
    data BLOB NOT NULL
);

CREATE TABLE figures (
    entry INTEGER NOT NULL,
    position INTEGER NOT NULL,
    image TEXT NOT NULL REFERENCES images,
    description TEXT NOT NULL,
    PRIMARY KEY (entry, position)
);

CREATE TABLE open_tick (
    entry INTEGER PRIMARY KEY,
    value BLOB NOT NULL
);

CREATE TABLE ticks (
    tick INTEGER PRIMARY KEY,
    entry INTEGER NOT NULL,
    state_hash TEXT NOT NULL,
    agents INTEGER NOT NULL,
    done INTEGER NOT NULL,
    cells INTEGER NOT NULL,
    failed_cells INTEGER NOT NULL,
    roots TEXT NOT NULL,
    scene TEXT
);

CREATE TABLE metrics (
    tick INTEGER NOT NULL,
    name TEXT NOT NULL,
    value,
    UNIQUE (tick, name)
);

CREATE TABLE problems (
    tick INTEGER NOT NULL,
    position INTEGER NOT NULL,
    agent TEXT NOT NULL,
    message TEXT NOT NULL,
    PRIMARY KEY (tick, position)
);

CREATE TABLE interventions (
    tick INTEGER NOT NULL,
    position INTEGER NOT NULL,
    code TEXT NOT NULL,
    PRIMARY KEY (tick, position)
);

CREATE TABLE inherited (
    position INTEGER PRIMARY KEY,
    tick INTEGER NOT NULL,
    failed INTEGER NOT NULL,
    entities TEXT NOT NULL,
    message BLOB NOT NULL
);

CREATE TABLE arrivals (
    tick INTEGER NOT NULL,
    position INTEGER NOT NULL,
    agents TEXT NOT NULL,
    late INTEGER NOT NULL,
    PRIMARY KEY (tick, position)
);

CREATE TABLE late_turns (
    tick INTEGER NOT NULL,
    agent TEXT NOT NULL,
    turn TEXT NOT NULL,
    PRIMARY KEY (agent, tick)
);

CREATE TABLE texts (
    id INTEGER PRIMARY KEY,
    text TEXT NOT NULL
);

CREATE TABLE messages (
    id INTEGER PRIMARY KEY,
    parent INTEGER REFERENCES messages,
    role TEXT NOT NULL,
    text TEXT NOT NULL,
    tool_calls TEXT,
    provider_data TEXT,
    images TEXT
);

CREATE TABLE calls (
    id INTEGER PRIMARY KEY,
    tick INTEGER NOT NULL,
    agent TEXT NOT NULL,
    number INTEGER NOT NULL,
    purpose TEXT NOT NULL,
    model TEXT NOT NULL,
    digest TEXT NOT NULL,
    system INTEGER REFERENCES texts,
    prompt INTEGER REFERENCES messages,
    schema INTEGER REFERENCES texts,
    reply TEXT NOT NULL,
    reused INTEGER NOT NULL
);
CREATE INDEX calls_by_tick ON calls (tick);

CREATE TABLE spare_replies (
    tick INTEGER NOT NULL,
    agent TEXT NOT NULL,
    number INTEGER NOT NULL,
    digest TEXT NOT NULL,
    reply TEXT NOT NULL,
    PRIMARY KEY (tick, agent, number, digest)
);

CREATE TABLE rescued_calls (
    tick INTEGER NOT NULL,
    agent TEXT NOT NULL,
    number INTEGER NOT NULL,
    digest TEXT NOT NULL,
    line TEXT NOT NULL,
    PRIMARY KEY (tick, agent, number, digest)
);

CREATE TABLE minds (
    agent TEXT NOT NULL,
    entry INTEGER NOT NULL,
    message INTEGER REFERENCES messages,
    state TEXT NOT NULL,
    PRIMARY KEY (agent, entry)
);

CREATE TABLE memories (
    agent TEXT NOT NULL,
    entry INTEGER NOT NULL,
    tick INTEGER NOT NULL,
    text TEXT NOT NULL,
    importance REAL NOT NULL,
    reflection INTEGER NOT NULL,
    UNIQUE (agent, entry, text)
);

CREATE TABLE sessions (
    name TEXT PRIMARY KEY,
    ttl REAL,
    last_used REAL NOT NULL
);

CREATE TABLE checkpoint_rows (
    entry INTEGER PRIMARY KEY,
    tick INTEGER NOT NULL,
    whole INTEGER NOT NULL,
    entities TEXT NOT NULL,
    rest BLOB NOT NULL,
    entity_chunks TEXT,
    rest_chunks TEXT
);

CREATE TABLE entity_rows (
    number INTEGER NOT NULL,
    field TEXT NOT NULL,
    entry INTEGER NOT NULL,
    until INTEGER,
    data TEXT NOT NULL,
    chunks TEXT,
    UNIQUE (number, field, entry)
);
CREATE INDEX replaced_rows ON entity_rows (until) WHERE until IS NOT NULL;
CREATE INDEX chunked_rows ON entity_rows (entry) WHERE chunks IS NOT NULL;

CREATE TABLE chunks (
    id INTEGER PRIMARY KEY,
    digest BLOB NOT NULL,
    size INTEGER NOT NULL,
    data BLOB,
    entry INTEGER,
    start INTEGER
);

CREATE TABLE approvals (
    agent TEXT PRIMARY KEY,
    task TEXT NOT NULL,
    cell BLOB NOT NULL,
    entry INTEGER NOT NULL
);

CREATE TABLE stages (
    id INTEGER PRIMARY KEY,
    pass INTEGER NOT NULL,
    name TEXT NOT NULL,
    worker TEXT NOT NULL,
    task TEXT NOT NULL,
    inputs TEXT NOT NULL,
    outputs TEXT NOT NULL,
    attempt INTEGER NOT NULL,
    status TEXT NOT NULL,
    problem TEXT,
    started REAL NOT NULL,
    seconds REAL NOT NULL,
    calls INTEGER NOT NULL,
    tokens INTEGER NOT NULL,
    details TEXT
);

CREATE TABLE stage_outputs (
    key TEXT NOT NULL,
    name TEXT NOT NULL,
    depends TEXT NOT NULL,
    digest TEXT NOT NULL,
    python TEXT NOT NULL,
    value BLOB NOT NULL,
    PRIMARY KEY (key, name)
);

CREATE TABLE stage_figures (
    call INTEGER NOT NULL REFERENCES calls,
    position INTEGER NOT NULL,
    image TEXT NOT NULL REFERENCES images,
    description TEXT NOT NULL,
    PRIMARY KEY (call, position)
);

CREATE TABLE stage_calls (
    id INTEGER PRIMARY KEY,
    key TEXT NOT NULL,
    agent TEXT NOT NULL,
    function TEXT NOT NULL,
    arguments TEXT NOT NULL,
    call TEXT NOT NULL,
    error TEXT,
    python TEXT NOT NULL,
    result BLOB
);

-- pieces.py writes this query.
CREATE VIEW entries AS $entries;

CREATE TRIGGER update_entry INSTEAD OF UPDATE ON entries BEGIN
    REPLACE INTO entry_rows VALUES (
        old.number, new.tick, new.kind, new.author, new.cell, new.text, new.output, new.error,
        new.effects, new.outcome, new.message
    );
END;

CREATE VIEW checkpoints AS
SELECT entry, tick, whole,
    '[' || ltrim(coalesce((
        SELECT group_concat(text, ',') FROM (
            SELECT CASE WHEN chunks IS NULL THEN data ELSE (
                SELECT group_concat((SELECT data FROM chunks WHERE chunks.id = part.value), '')
                FROM json_each(saved.chunks) AS part
            ) END AS text
            FROM entity_rows AS saved
            WHERE saved.entry <= head.entry AND coalesce(until > head.entry, 1)
            ORDER BY number, field
        )
    ), '') || iif(entities = '[]', '', ',') || substr(CASE WHEN entity_chunks IS NULL THEN entities ELSE (
        SELECT group_concat((SELECT data FROM chunks WHERE chunks.id = part.value), '')
        FROM json_each(entity_chunks) AS part
    ) END, 2), ',') AS entities,
    rest
FROM checkpoint_rows AS head;

CREATE TRIGGER delete_checkpoint INSTEAD OF DELETE ON checkpoints BEGIN
    DELETE FROM checkpoint_rows WHERE entry = old.entry;
END;

CREATE VIEW cells AS
SELECT a.number, a.tick, a.author, a.text AS code, z.error IS NULL AS ok, z.output, z.error
FROM entry_rows AS a JOIN entry_rows AS z
    ON z.number = coalesce((SELECT max(number) FROM entry_rows WHERE cell = a.number), a.number)
WHERE a.kind IN ('Cell', 'RefCell', 'Reveal');

CREATE VIEW observations AS
SELECT number, tick, author, text FROM entries WHERE kind = 'Observe' AND text != '';

CREATE VIEW changes AS
SELECT entry, tick, author, entity_id, entity, field, old, new, edits,
    entity || CASE WHEN substr(field, 1, 1) IN ('', '[') THEN '' ELSE '.' END || field AS path,
    ltrim(summary, ': ') AS summary
FROM (
    SELECT *, json_extract(effects, '$[3]."' || entity_id || '"') AS entity
    FROM (
        SELECT entry, tick, author, effects,
            coalesce(json_extract(summary, '$[1][0]'), json_extract(change, '$[0]')) AS entity_id,
            coalesce(json_extract(summary, '$[1][1]'), json_extract(change, '$[1]')) AS field,
            json_extract(change, '$[3]') AS old,
            json_extract(change, '$[4]') AS new,
            nullif(json_extract(change, '$[5]'), '[]') AS edits,
            json_extract(summary, '$[3]') AS summary
        FROM (
            SELECT number AS entry, tick, author, c.json AS effects, c.value AS change,
                CASE json_extract(c.value, '$[5][#-1][0]')
                    WHEN 'summary' THEN json_extract(c.value, '$[5][#-1]') END AS summary
            FROM entries, json_each(effects, '$[0]') AS c
        )
    )
) AS told
WHERE told.summary IS NOT '';

CREATE VIEW reads AS
SELECT *,
    entity || CASE WHEN substr(field, 1, 1) IN ('', '[') THEN '' ELSE '.' END || field AS path
FROM (
    SELECT number AS entry, tick, author,
        json_extract(r.value, '$[0]') AS entity_id,
        json_extract(r.json, '$[3]."' || json_extract(r.value, '$[0]') || '"') AS entity,
        json_extract(r.value, '$[1]') AS field,
        json_extract(r.value, '$[3]') AS written_in,
        json_extract(r.value, '$[4]') AS writer
    FROM entries, json_each(effects, '$[2]') AS r
);

CREATE VIEW replies AS
SELECT id, tick, agent, number, purpose, model, reused,
    json_extract(reply, '$.text') AS text,
    json_extract(reply, '$.reasoning') AS reasoning,
    json_extract(reply, '$.error') AS error,
    json_extract(reply, '$.prompt_tokens') AS prompt_tokens,
    json_extract(reply, '$.completion_tokens') AS completion_tokens,
    json_extract(reply, '$.cached_tokens') AS cached_tokens,
    coalesce(json_extract(reply, '$.cache_write_tokens'), 0) AS cache_write_tokens,
    coalesce(json_extract(reply, '$.reasoning_tokens'), 0) AS reasoning_tokens,
    json_extract(reply, '$.cost') AS cost
FROM calls;
