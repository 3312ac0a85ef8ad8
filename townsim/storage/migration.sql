-- The steps from format 1 to format 2. New tables, indexes and views need none: they are made from
-- schema.sql. A new column goes last in its table there, and needs an ALTER TABLE here.

INSERT INTO settings VALUES ('rules', '1');
ALTER TABLE messages ADD COLUMN provider_data TEXT;
ALTER TABLE messages ADD COLUMN images TEXT;
ALTER TABLE stages ADD COLUMN details TEXT;
INSERT INTO checkpoint_rows SELECT *, NULL, NULL FROM checkpoints;
DROP TABLE checkpoints;
DROP TABLE entry_rows;
ALTER TABLE entries RENAME TO entry_rows;
