"""The relations between the columns of `ranges_from`: a module for each kind, and `survey`."""
