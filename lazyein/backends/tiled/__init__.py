"""Formulas as ordinary torch calls: whole, or in tiles of bounded size. Runs anything, on any device."""
