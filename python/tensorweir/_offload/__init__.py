"""`offload` and `stage`."""
