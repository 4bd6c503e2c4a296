"""Every private name of PyTorch and the frameworks that we use, and everything that we patch.

Each is looked up when it is first needed, so a name that has gone stops only what depends on it.
"""
