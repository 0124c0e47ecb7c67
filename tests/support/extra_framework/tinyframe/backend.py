"""All that trainprobe needs to record the calls of tinyframe's layers."""

import os
import sys
import time

import numpy as np

import tinyframe
from trainprobe import TrainprobeError
from trainprobe.capture import frameworks, ranks
from trainprobe.capture.backend import Backend
from trainprobe.capture.module_tree import ModuleTree
from trainprobe.capture.observer import Observer
from trainprobe.capture.patching import wrap
from trainprobe.capture.recording import Recording
from trainprobe.numerics.scan import fingerprint_array
from trainprobe.schema import records
from trainprobe.schema.records import NONE, Call, Kind, Origin, Phase


class Layers(ModuleTree):
    def tensors(self, buffers):
        return []

    def _children(self, module):
        return module.children.items()

    def _describe(self, module):
        return "Layer", {}

    def _is_model(self, module):
        return True

    def _possible_parents(self):
        return ()


class Arrays(Observer):
    def __init__(self, recording, model):
        own_code = [os.path.dirname(__file__)]
        super().__init__(recording, lambda x: isinstance(x, np.ndarray), own_code, ())
        self.models = Layers(self.journal.add_module, recording.selection, model and [model])

    def observe(self, call, kind, name, leaves, saved, afresh=True):
        signature = records.Signature(kind, name, "", leaves.scalars, tuple(leaves.names), ())
        call.signature = self.journal.add_signature(repr(signature), signature)
        call.inputs = tuple(map(self._value, leaves.tensors))
        return self.journal.add_call(call)

    def watch_gradient(self, tensor, action):
        """It has no gradients."""

    def _value(self, array):
        strides = tuple(stride // array.itemsize for stride in array.strides)
        spec = self.journal.add_spec(records.Spec(array.dtype.name, array.shape, strides, "cpu"))
        value = records.Value(spec, fingerprint_array(array), origin=Origin.EXTERNAL)
        return self.journal.add_value(value)


class Recorder:
    def __init__(self, request, rank_and_world_size):
        options = request.options.for_header() | {"depth": "modules"}
        header = records.Header(*rank_and_world_size, "tinyframe", {}, options, time.time())
        self._recording = Recording(request.folder, header, request.options, self, None)
        self._arrays, self._open = Arrays(self._recording, request.model), []
        self.disk, self.step = self._recording.disk, self._recording.next_step
        self._patch = wrap(tinyframe.Layer, "__call__", self._around)

    def close(self, problem):
        self._patch.remove()
        self._recording.guarded(self._recording.close, problem)
        self._recording.journal.join()

    def finish_step(self, whole, last):
        return records.StepEnd(False)

    def run_notes(self):
        return []

    def choose_again(self):
        self._arrays.models.choose_again()

    def follow_selection(self):
        """Its one hook costs too little to be switched off."""

    def _around(self, original, args, kwargs):
        if not self._open:
            self._recording.begin_root_forward()
        phase = Phase.FORWARD if self._open else Phase.INPUT
        self._open.append(self._note(args[0], phase, Kind.ENTER, "args", args[1:]))
        result = original(*args, **kwargs)
        self._note(args[0], Phase.FORWARD, Kind.EXIT, "out", result)
        self._open.pop()
        return result

    def _note(self, layer, phase, kind, name, value):
        arrays = self._arrays
        with arrays.journal.lock:
            entry = arrays.models.find(layer) or arrays.models.discover(layer)
            scope = self._open[-1] if self._open else NONE
            call = Call(NONE, phase, entry.index, scope, arrays.whole_place(sys._getframe()), ())
            return arrays.observe(call, kind, "Layer", arrays.leaves(name, value), False)


class TinyBackend(Backend):
    def rank_and_world_size(self):
        return ranks.without_group(frameworks.named("tinyframe"))

    def seed(self, seed, deterministic):
        tinyframe.generator = np.random.default_rng(seed)

    def prepare_process(self, options, undo):
        return None

    def start_recorder(self, request, undo):
        return Recorder(request, self.rank_and_world_size())

    def prepare_watch(self, model, optimizer, plan):
        raise TrainprobeError("tinyframe trains nothing that could be monitored.")

    def config_keeper(self, folder, rank):
        raise TrainprobeError("tinyframe has no settings.")

    def checkpoint_tensors(self, models, optimizers):
        return [], []

    def living(self):
        return [], []

    def weights(self, model):
        return iter(())


BACKEND = TinyBackend()
