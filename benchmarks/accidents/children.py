"""Trainings in processes that are forked from this one, which has imported PyTorch already."""

import json
import os
import signal
import traceback
import warnings

from accidents.training import train
from trainprobe import TrainprobeError


class Child:
    def __init__(self, *arguments, prepare=None, pause=None, **options):
        """`prepare` runs first in the child, and `pause` after each step."""
        reading, writing = os.pipe()
        self.steps, self.outcome = 0, None
        if pid := os.fork():
            os.close(writing)
            self.pid, self._lines = pid, os.fdopen(reading)
            return

        def tell(**news):
            os.write(writing, json.dumps(news).encode() + b"\n")

        def ended(step):
            tell(steps=step + 1)
            if pause:
                pause(step)

        try:
            warnings.simplefilter("ignore")
            if prepare:
                prepare()
            tell(outcome=train(*arguments, ended=ended, **options))
        except TrainprobeError:
            tell(outcome="refused")
        except BaseException:
            tell(outcome=traceback.format_exc(-2))
        finally:
            os._exit(0)

    def await_steps(self, count):
        while self.steps < count and (line := self._lines.readline()):
            vars(self).update(json.loads(line))

    def finish(self):
        """The digest of its weights, "refused", a traceback, or None if it was killed."""
        with self._lines:
            self.await_steps(float("inf"))
        os.waitpid(self.pid, 0)
        return self.outcome

    def kill(self):
        os.kill(self.pid, signal.SIGKILL)
        return self.finish()
