"""Bounds on what an adapter may ask of the server, set well above what people train."""

MAX_WEIGHT_FILE_BYTES = 16 * 2**30
MAX_SIDE_FILE_BYTES = 64 * 2**20
"""Each of the config and the tokenizer's files."""
MAX_ADAPTER_BYTES = MAX_WEIGHT_FILE_BYTES + 2**30
"""Room for all of an adapter's files, for whoever must bound an upload before seeing them."""
MAX_TENSORS = 250_000
"""LoRA on every expert of a model with 94 layers of 128 experts takes 73,000."""
MAX_ADDED_TOKENS = 2**18
MAX_LABELS = 4096
MAX_NAME_LENGTH = 256
MAX_COMPOSITION_PARTS = 64
MAX_SPLIT_SIDES = 64
MAX_METADATA_BYTES = 4096
"""Of one version, as JSON. The router holds that of every kept version in memory."""
MAX_METADATA_LEVELS = 16
"""Far less than the parser's own limit, which the manifest around it must stay within."""
