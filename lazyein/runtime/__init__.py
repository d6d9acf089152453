"""From a formula and its tensors to a result: planning, caching, execution and autograd."""
