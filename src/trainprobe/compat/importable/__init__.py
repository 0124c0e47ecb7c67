"""`trainprobe run` puts this folder on `sys.path`, where spawned workers find it too."""
