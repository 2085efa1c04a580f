"""Speculative decoding: who guesses a sequence's next tokens, and which guesses get a row."""
