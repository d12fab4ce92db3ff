"""Reads fitted objects by their attributes, so that none of their libraries is imported here."""
