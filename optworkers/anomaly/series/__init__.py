"""Readings in time: what to expect of each series, and the incidents among the alerts."""
