"""Streaming visual inspection that learns from good parts only."""
