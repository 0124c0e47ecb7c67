"""`python -m trainprobe`, which is also how torchrun starts it."""

import sys

from trainprobe.cli.main import main

sys.exit(main())
