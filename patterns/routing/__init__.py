"""Finds a router's choice of experts and its sort of the tokens, or anything of their kinds."""
