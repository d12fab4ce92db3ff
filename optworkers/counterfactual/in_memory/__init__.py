"""`explain`: the job on rows in memory, with no files and no Ray."""
