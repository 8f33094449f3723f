"""The document filters: cleaning, quality, deduplication and decontamination."""
