"""The check to run on a GPU: the backend tests on compiled kernels, then a short benchmark."""
