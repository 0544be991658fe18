"""A user's options, which become an `Options` only once something is built or reported."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ....caching.context import Context, context, registry_in_use

if TYPE_CHECKING:
    from ....compiler.options import Options


class Request:
    """Options that are in a key of the cache have been checked by the build that stored it."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self.given, self._registry = dict(given), registry_in_use()
        if self._registry is not None or "patterns" in given:
            # The registry has been imported, which is what takes time.
            patterns = self.options.patterns
            self.given |= {} if patterns is None else {"patterns": patterns}

    @functools.cached_property
    def options(self) -> "Options":
        from ....compiler.options import Options
        from ....patterns import BUILT_IN

        return replace(Options.for_pytorch(self.given), registry=self._registry or BUILT_IN)

    def context(self, for_gpu: bool) -> Context:
        return context(self.given, self._registry, for_gpu)
