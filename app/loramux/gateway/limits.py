"""Bounds on one request, set well above what people send."""

MAX_BODY_BYTES = 32 * 2**20
"""Of any request but an upload."""
MAX_BODY_VALUES = 2**21
"""Commas and opening brackets. Parsing costs by the value, and holds the GIL while it lasts."""
MAX_FIELDS = 256
"""Of one JSON object in a body, apart from those whose names are the caller's own."""
MAX_REFERENCE_LENGTH = 4096
"""Of text that names a model, an adapter or a source."""
MAX_SEQUENCES = 2048
"""Prompts times `n`."""
MAX_N = 128
MAX_TOKENS = 2**23
"""Of all sequences, prompts and outputs, with each alternative in logprobs as one more. Ray Serve
buffers whatever a client has not read yet, so this is also what bounds a slow reader's buffer."""
MAX_CHARACTERS_PER_TOKEN = 32
"""Text longer than the context times this cannot fit, and is refused before it is tokenised."""
MAX_MESSAGES = 16_384
MAX_STOP_TOKENS = 1024
MAX_BIASED_TOKENS = 65_536
MAX_TOOLS = 512
MAX_UPLOADED_FILES = 64
MAX_PAGE_SIZE = 1000
MAX_USAGE_ROWS = 1_000_000
