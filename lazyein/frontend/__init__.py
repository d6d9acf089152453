"""Index functions: their sizes, and the structure in them."""
