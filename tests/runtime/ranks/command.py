"""The `byoc` command, as a program that a launcher can start."""

import sys

from byoc.commands.cli import main

sys.exit(main())
