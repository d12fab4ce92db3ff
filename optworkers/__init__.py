"""Batch optimization on Ray: counterfactuals, projections and anomaly weight search."""

__version__ = "0.1.0"
