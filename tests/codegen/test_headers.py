"""Which folders of headers may include which."""

import re

from byoc.codegen.toolchain.compilers import INCLUDE_DIR

SHARED = {"common", "host", "sm80", "sm90"}
BUILT_ON_THE_GEMM = {"conv", "experts", "collective"}


def test_a_header_includes_only_shared_ones_and_its_own_familys():
    root, found = INCLUDE_DIR / "byoc", set()
    for file in root.glob("*/**/*.*h"):
        included = re.findall(r'#include "byoc/(\w+)/', file.read_text())
        found |= {(file.relative_to(root).parts[0], other) for other in included}
    foreign = {(folder, other) for folder, other in found if other not in {folder, *SHARED}}
    assert foreign == {(folder, "gemm") for folder in BUILT_ON_THE_GEMM}
