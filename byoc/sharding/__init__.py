"""Makes one rank's module of an unsharded one. `modules.py` has the way, top to bottom."""
