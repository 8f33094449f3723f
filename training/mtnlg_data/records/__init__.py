"""The one reader of users' files of records: JSON Lines, JSON arrays, CSV, TSV and Parquet."""
