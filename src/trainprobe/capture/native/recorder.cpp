// The native recorder's entries: from the dispatcher, from autograd and from Python.
//
// Its state is touched only with the GIL and the journal's lock. A kernel runs without the lock.
#include <pthread.h>

#include "dispatch_keys.h"
#include "modules.h"

namespace trainprobe {

struct Recorder {
  // `native` is a `Connection` of torch/native_recorder.py, which this one's Python object keeps
  // alive.
  explicit Recorder(py::handle native)
      : native(native),
        recording(native.attr("context"), native.attr("lanes").cast<CudaLanes&>()),
        values(recording, native),
        observer(recording, values, native),
        modules(recording, observer, native.attr("modules"), native) {
    if (py::object twin = native.attr("operators"); !twin.is_none())
      operators.emplace(recording, values, twin, native);
  }

  py::handle native;
  Recording recording;
  Values values;
  Observer observer;
  Modules modules;
  std::optional<Operators> operators;
};

namespace {

// Read without the GIL, so that no thread asks for it once a recording is over.
std::atomic<bool> is_intercepting = false;
PyObject* current_object = nullptr;  // owned
Recorder* current = nullptr;

// Works on the current recorder, and keeps it alive meanwhile.
struct Holding {
  py::object object = py::reinterpret_borrow<py::object>(current_object);
  Recorder* recorder = current;
};

struct Gil {
  PyGILState_STATE state = PyGILState_Ensure();
  ~Gil() { PyGILState_Release(state); }
};

// PyTorch carries Python's errors between threads in an exception of its own.
template <class Action>
void with_python(Action&& action) {
  Gil gil;
  try {
    action();
  } catch (py::error_already_set& raised) {
    raised.restore();
    python_error error;
    error.persist();
    throw error;
  }
}

// The exception that is being handled, as Python will see it. It stays as it is.
py::object python_exception(const std::exception& error, const py::error_scope& pending) {
  if (auto* known = dynamic_cast<const py::error_already_set*>(&error)) return known->value();
  if (pending.type) {
    for (PyObject* part : {pending.type, pending.value, pending.trace}) Py_XINCREF(part);
    PyErr_Restore(pending.type, pending.value, pending.trace);
  } else {
    torch::translate_exception_to_python(std::current_exception());
  }
  return py::error_already_set().value();
}

bool is_wanted() {
  if (is_intercepting.load(std::memory_order_relaxed))
    return !c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::Python);
  include_keys(false);  // leaving inference_mode brings back the keys from before it
  return false;
}

void record(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  keys = keys & below(RECORDING_KEY);
  if (!is_wanted()) return op.redispatchBoxed(keys, stack);
  c10::impl::ExcludeDispatchKeyGuard inside(OWN_KEYS);
  struct Open : Holding {
    Begun begun;
  };
  std::optional<Open> open;
  // With the GIL, which `open` needs to end.
  auto conclude = [&](auto&& action) {
    auto close = c10::make_scope_exit([&] { open.reset(); });
    open->recorder->recording.guarded([&] { action(*open->recorder->operators, open->begun); });
  };
  size_t first = stack->size() - op.schema().arguments().size();
  std::optional<Gil> gil(std::in_place);
  with_python([&] {
    if (!current || !current->operators) return;
    bool is_begun = false;
    open.emplace();
    auto close = c10::make_scope_exit([&] {
      if (!is_begun) open.reset();
    });
    open->recorder->recording.guarded([&] {
      is_begun = open->recorder->operators->begin(op, IValues(*stack).slice(first), open->begun);
    });
  });
  if (!open || !open->begun.is_brief()) gil.reset();
  if (!open) return op.redispatchBoxed(keys, stack);
  try {
    op.redispatchBoxed(keys, stack);
  } catch (const std::exception& error) {
    with_python([&] {
      py::error_scope pending;
      conclude([&](Operators& operators, Begun& begun) {
        py::object raised = python_exception(error, pending);
        if (PyErr_GivenExceptionMatches(raised.ptr(), PyExc_Exception))
          operators.fail(begun, raised);
      });
    });
    throw;
  } catch (...) {
    with_python([&] { open.reset(); });
    throw;
  }
  with_python([&] {
    conclude([&](Operators& operators, Begun& begun) {
      operators.finish(begun, IValues(*stack).slice(first));
    });
  });
}

void route(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  keys = keys & below(ROUTING_KEY);
  if (!keys.has(c10::DispatchKey::Python) || !is_wanted()) return op.redispatchBoxed(keys, stack);
  c10::impl::ExcludeDispatchKeyGuard inside(OWN_KEYS);
  PyObject* mode = nullptr;  // owned
  with_python([&] {
    if (current && current->recording.is_live())
      mode = call(current->native, NAME("start_mode")).release().ptr();
  });
  auto stop = [&] {
    if (!mode) return;
    with_python([&] {
      py::error_scope pending;
      call(owned(mode), NAME("close"));
    });
  };
  try {
    op.redispatchBoxed(keys - OWN_KEYS, stack);
  } catch (...) {
    stop();
    throw;
  }
  stop();
}

void register_kernels() {
  static bool is_done = false;
  if (is_done) return;
  auto& dispatcher = c10::Dispatcher::singleton();
  for (auto key : {RECORDING_KEY, ROUTING_KEY})
    if (dispatcher.hasBackendFallbackForDispatchKey(key))
      throw std::runtime_error(std::string("another library uses the dispatch key ") +
                               toString(key));
  // For good: a thread may still have the keys when a recording is over.
  using Kernel = c10::KernelFunction;
  new c10::RegistrationHandleRAII(dispatcher.registerFallback(
      RECORDING_KEY, Kernel::makeFromBoxedFunction<&record>(), "trainprobe"));
  new c10::RegistrationHandleRAII(dispatcher.registerFallback(
      ROUTING_KEY, Kernel::makeFromBoxedFunction<&route>(), "trainprobe"));
  pthread_atfork(nullptr, nullptr, [] {
    is_intercepting = false;
    Recording::forks++;
  });
  is_done = true;
}

void make_current(py::handle object) {
  is_intercepting = false;
  GradientHook::current_round++;
  current = object.is_none() ? nullptr : object.cast<Recorder*>();
  py::handle before = std::exchange(current_object, current ? object.inc_ref().ptr() : nullptr);
  before.dec_ref();
}

// What a module hook does natively. Whatever that has no way for is left to the twin's `method`.
template <class Action, class... Arguments>
void hook(Recorder& self, Action&& action, Name& method, const Arguments&... arguments) {
  bool is_done = false;
  self.recording.guarded([&] { is_done = action(); });
  if (!is_done) call(get(self.native, NAME("modules")), method, arguments...);
}

}  // namespace

torch::autograd::variable_list GradientHook::operator()(
    const torch::autograd::variable_list& gradients) {
  if (round == current_round && gradients.at(slot).defined()) {
    with_python([&] {
      Holding held;
      if (!held.recorder) return;
      held.recorder->recording.guarded([&] {
        if (round == current_round)
          held.recorder->modules.record_gradient(boundary, gradients[slot]);
      });
    });
  }
  return gradients;
}

}  // namespace trainprobe

PYBIND11_MODULE(MODULE_NAME, module) {
  using namespace trainprobe;
  bind_lock(module);
  bind_step_records(module);
  bind_memory(module);
  bind_forward_index(module);
  bind_cuda_lanes(module);
  module.def("register_kernels", &register_kernels);
  module.def("make_current", &make_current);
  module.def("include_keys", &include_keys);
  module.def("intercept", [](bool on) { is_intercepting = on; });
  py::class_<Recorder>(module, "Recorder", py::module_local(), py::dynamic_attr())
      .def(py::init<py::handle>())
      .def("before",
           [](Recorder& self, py::handle module, py::handle args, py::handle frame) {
             hook(
                 self, [&] { return self.modules.enter(module, args, frame); }, NAME("before"),
                 module, args, frame);
           })
      .def("after",
           [](Recorder& self, py::handle module, py::handle args, py::handle result,
              py::handle frame) {
             hook(
                 self, [&] { return self.modules.leave(module, result, false); }, NAME("after"),
                 module, args, result, frame);
           })
      .def("after_own_hooks",
           [](Recorder& self, py::handle module, py::handle result) {
             hook(
                 self, [&] { return self.modules.leave(module, result, true); },
                 NAME("after_own_hooks"), module, result);
           })
      .def("boundary_of",
           [](Recorder& self, py::handle tensor, py::handle name, int call, py::handle scope) {
             return self.modules.boundary_of(tensor, name, call, scope);
           })
      .def("forget_boundaries", [](Recorder& self) { self.modules.forget_boundaries(); })
      .def("observe_each",
           [](Recorder& self, py::handle kind, py::handle phase, py::list rows) {
             auto launch = c10::make_scope_exit([&] { self.recording.lanes.launch(); });
             return self.observer.observe_each(kind, phase, std::move(rows));
           })
      .def("sample_each",
           [](Recorder& self, py::list tensors, py::handle otherwise) {
             py::list samples;
             for (py::handle tensor : tensors) {
               py::object sample = self.observer.sample(tensor);
               samples.append(sample.is_none() && !tensor.is_none() ? otherwise(tensor) : sample);
             }
             return samples;
           })
      .def("choose_again", [](Recorder& self) { self.operators.value().choose_again(); });
}
