"""Shards to masked batches."""
