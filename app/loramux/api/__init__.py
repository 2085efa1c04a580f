"""HTTP: a module for each dialect, the API keys, and the status page."""
