"""Two quick searches for a scorecard that takes some numbers raw, beside those in bins."""
