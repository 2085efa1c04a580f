"""Where an adapter's files come from: a folder, the hub, S3, an upload, tensors or a sum."""
