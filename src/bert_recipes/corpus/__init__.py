"""Builds a corpus: reads documents from a source, cuts them into sequences, and writes those as MDS shards."""
