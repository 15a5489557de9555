"""Batch, score, store, publish, commit."""
