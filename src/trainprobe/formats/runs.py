"""Opens whatever can stand for a run. The kind of input is detected, never declared."""

from trainprobe.store.reader import open_run as open_run
