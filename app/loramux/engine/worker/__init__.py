"""One shard's tensors: its weights, its pool, and the running of a step's plan on its device."""
