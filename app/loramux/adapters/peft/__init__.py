"""The parts of PEFT's format, each read or refused. `reader.py` puts them together."""
