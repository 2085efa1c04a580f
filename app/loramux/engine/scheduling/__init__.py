"""Which tokens run in each step, and who holds which page. Integers only: no tensor, no device."""
