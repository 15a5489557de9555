"""Metrics and the studies of the paper."""
