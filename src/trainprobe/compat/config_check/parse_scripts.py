"""The child of `add_script_settings`: reads a set-up, and prints it with its scripts parsed."""

import sys

from trainprobe.analysis.config.launch_scripts import with_script_settings
from trainprobe.store.config import decode_setup, encode_setup

if __name__ == "__main__":
    setup = decode_setup(sys.stdin.buffer.read(), "the request")
    sys.stdout.buffer.write(encode_setup(with_script_settings(setup)))
