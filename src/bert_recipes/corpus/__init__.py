"""Sources to documents to sequences to shards."""
