"""The child of `add_script_settings`: parses the scripts of a configuration, and prints it."""

import sys

from trainprobe.analysis.config.launch_scripts import with_script_settings
from trainprobe.store.config import decode_config, encode_config

if __name__ == "__main__":
    config = decode_config(sys.stdin.buffer.read(), "the request")
    sys.stdout.buffer.write(encode_config(with_script_settings(config)))
