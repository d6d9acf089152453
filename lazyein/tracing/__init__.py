"""From torch calls to formulas."""
