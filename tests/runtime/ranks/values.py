"""Runs every check that leaves the channel healthy: values.py host|device."""

import sys

import buffer_checks
import collective_checks
import device_checks
import forest_checks
from harness import LAUNCH, MEMORIES, record

from byoc.runtime import default_channel

memory = MEMORIES[sys.argv[1]]()
modules = [collective_checks, buffer_checks, forest_checks]
for module in modules + [device_checks] * memory.on_device:
    for name, check in list(vars(module).items()):
        if name.startswith("check_") and (LAUNCH.launcher == "mpiexec" or "_mpi_" not in name):
            record(check, default_channel(), memory)
