"""From a raw crawl to a clean, blended corpus, on datatrove's executors."""
