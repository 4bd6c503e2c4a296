"""`load`, `attach`, `plan`, `stream` and `stats`; the hub, and formats that need Python."""
