"""The expression language: immutable scalar formulas of index variables, and the passes over them."""
