"""What records say, for a run's results, its report and `explain` alike."""
