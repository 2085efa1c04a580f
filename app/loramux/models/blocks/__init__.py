"""The pieces that a decoder is made of. `specs.py` describes them as data; the rest run them."""
