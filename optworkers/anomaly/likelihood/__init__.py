"""Turns raw columns into log-likelihoods, with a small probability model for each column."""
