"""Names: which adapter version a tenant means by each, and who may change that."""
