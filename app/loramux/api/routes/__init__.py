"""The routes that manage and describe the server."""
