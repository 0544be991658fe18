"""Where the commands put their results, and what those may not replace."""

import os
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..codegen.errors import ByocError
from ..codegen.tuning.records import default_path
from ..frontends.files.outputs import check_place, is_same_file


class Files:
    """What a command reads and writes. An output may be no input, and no other output."""

    def __init__(self, args: Namespace, *outputs: str | None) -> None:
        self._inputs = {Path(args.model): "the model"}
        self._inputs |= {
            Path(path): f"the --input {name}" for name, path in vars(args).get("input", {}).items()
        }
        self._inputs |= {Path(path): "a plugin" for path in args.plugin if os.path.isfile(path)}
        self._outputs: list[Path] = []
        records = Path(vars(args).get("records") or default_path())
        if vars(args).get("tune"):
            self.add_output(records)
        else:
            self._inputs.setdefault(records, "the tuning records")
        for output in outputs:
            if output is not None:
                self.add_output(Path(output))

    def add_output(self, output: Path) -> None:
        """Before any long work."""
        check_place(output)
        self._require_apart(output, self._inputs | dict.fromkeys(self._outputs, "another output"))
        self._outputs.append(output)

    @contextmanager
    def reading(self, role: str = "a file that the model reads") -> Iterator[None]:
        """Takes as inputs the files that Python reads meanwhile, such as a model's weights."""
        read: list[Path] = []
        listening = True

        def note(event: str, details: tuple) -> None:
            if listening and event == "open" and not isinstance(details[0], int):
                path, _, flags = details
                if flags & os.O_ACCMODE != os.O_WRONLY and os.path.isfile(path):
                    read.append(Path(os.fsdecode(path)).absolute())

        sys.addaudithook(note)  # It cannot be removed.
        try:
            yield
        finally:
            listening = False
        self._inputs |= {path: role for path in read if path not in self._inputs}
        for output in self._outputs:
            self._require_apart(output, self._inputs)

    @staticmethod
    def _require_apart(output: Path, others: dict[Path, str]) -> None:
        for other, role in others.items():
            if is_same_file(output, other):
                raise ByocError(f"writing {output} would overwrite {role}, {other}")
