"""A PyTorch model's builds in the cache.

`starts` finds one by the graph of Dynamo or of an export, and `functional` by AOTAutograd's.
Failing both, `machine` still finds each segment's library.
"""
