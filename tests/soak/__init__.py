"""A real server under mixed traffic, swaps and faults, with its answers checked against PEFT.

`python -m tests.soak` runs it. docs/operations.md says what it does and what it must show.
"""
