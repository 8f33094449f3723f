"""What decides a document's fate: cleaning, quality, deduplication and decontamination."""
