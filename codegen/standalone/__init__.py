"""A folder of source that builds by itself, into a library that C calls without TVM."""
