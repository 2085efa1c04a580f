"""The server's own copy of each adapter, in `state_dir`, under the hash of its content."""
