"""What an import does when a framework or a converter gives up."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

# TVM's messages print an operator with all its fields.
_OPERATOR_DUMP = re.compile(r'ir\.Op\(.*?name="([^"]+)".*?support_level=\d+\)')


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return _OPERATOR_DUMP.sub(r"\1", lines[0]) if lines else type(error).__name__


@contextmanager
def abandoned_on_error(builder: Any) -> Iterator[None]:
    """Closes the block of a half-built function, which TVM would complain of on stderr."""
    try:
        yield
    except BaseException:
        with suppress(RuntimeError):  # none was open yet
            builder._end_block()
        raise
