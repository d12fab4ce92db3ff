"""From a job's settings, its model and its reference table to one `Problem`."""
