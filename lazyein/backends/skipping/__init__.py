"""Skipping the pairs that the data rule out: conditions that fail, values that cannot win, and terms below rounding."""
