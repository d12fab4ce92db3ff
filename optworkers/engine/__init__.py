"""Plans parts, runs them in this process or on Ray, and stores them. Knows no mathematics."""
