"""Reads a user's table for an anomaly job: which columns, as what, and which rows are usable."""
