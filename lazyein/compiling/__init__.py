"""`le.jit`: a function traced once with symbolic sizes, and replayed while its guards hold."""
