"""lazyein's speed and memory targets, measured beside its peers: `python -m benchmarks --help`."""
