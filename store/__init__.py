"""Parquet tables, model versions and SQL: the only code that knows the store's paths."""
