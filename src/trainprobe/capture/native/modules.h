// Repeats capture/torch/modules.py for routine calls: those of a known module inside another, with
// dense tensors and plain values as arguments. For all else it returns false, with nothing changed.
#pragma once

#include "observer.h"
#include "operators.h"

namespace trainprobe {

// Tells `Modules::record_gradient` of a gradient. It holds nothing of Python's, since a graph may
// be freed on any thread, and after the recording has ended.
struct GradientHook : torch::autograd::FunctionPreHook {
  static inline std::atomic<int64_t> current_round = 0;  // hooks of earlier ones do nothing
  int64_t round = current_round;
  size_t boundary, slot;

  GradientHook(size_t boundary, size_t slot) : boundary(boundary), slot(slot) {}
  torch::autograd::variable_list operator()(
      const torch::autograd::variable_list& gradients) override;
  // Releases differ in which of these compiled autograd calls.
  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs&) {}
  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs&) const {}
};

class Modules {
 public:
  Modules(Recording& recording, Observer& observer, py::handle twin, py::handle native)
      : recording_(recording),
        observer_(observer),
        twin_(twin),
        native_(native),
        kernels_(get(twin, NAME("kernels"))),
        entries_(get(recording.models, NAME("entries"))),
        watches_edges_(truth(twin, NAME("watches_edges"))) {}

  bool enter(py::handle module, py::handle args, py::handle frame) {
    bool in_backward = in_backward_pass();
    py::object outer = last_of(recording_.scopes);
    if (!outer || !is_routine(in_backward) || truth(outer, NAME("in_backward")) != in_backward)
      return false;
    py::object entry = entry_of(module);
    if (!entry || get(module, NAME("_modules")).contains(py::handle(NAME("_orig_mod").text)))
      return false;
    py::object choice = get(entry, NAME("choice"));
    if (truth(choice, NAME("opens_scope"))) return false;

    bool is_recorded =
        truth(choice, NAME("recorded")) && truth(recording_.state, NAME("in_window"));
    Leaves leaves;
    py::object keywords, training;
    if (is_recorded) {
      keywords = keyword_arguments(frame);
      training = get(module, NAME("training"));
      leaves.key.add(ENTER, truth(training));
      leaves.key.add_text(text_of(get(entry, NAME("class_name"))));
      if (!flatten(args, leaves) || (keywords && !flatten(keywords, leaves))) return false;
    }
    bool is_inside = false;
    int place = recording_.places.capture(frame, get(outer, NAME("frame")),
                                          number(outer, NAME("place")), &is_inside);
    if (!is_inside) return false;
    if (!in_backward) set(entry, NAME("place"), to_python(place));

    int index = number(entry, NAME("index")), around = number(outer, NAME("call"));
    py::object scope = make(get(native_, NAME("scope")), module, index, choice, frame, place,
                            in_backward, around, is_recorded);
    if (is_recorded) {
      if (!kernels_.is_none()) enter_body(scope, module, leaves);
      Edge edge = edge_of(leaves, [&] {
        return call(native_, NAME("entry"), get(entry, NAME("class_name")), args, frame,
                    truth(training));
      });
      Call entering{edge.signature, in_backward ? BACKWARD : FORWARD, index, around, place,
                    NONE,           in_backward ? RECOMPUTED : 0};
      int at =
          observer_.observe(entering, ENTER, leaves.tensors, truth(choice, NAME("saved")), false);
      set(scope, NAME("call"), to_python(at));
      watch_edge(edge, leaves, at, scope, true);
    }
    if (truth(module, NAME("_forward_hooks")))
      call(twin_, NAME("end_after_own_hooks"), scope, module);
    py::reinterpret_borrow<py::list>(recording_.scopes).append(scope);
    return true;
  }

  bool leave(py::handle module, py::handle result, bool after_own_hooks) {
    Py_ssize_t depth = PyList_GET_SIZE(recording_.scopes.ptr());
    py::object scope = last_of(recording_.scopes);
    if (depth < 2 || !get(scope, NAME("owner")).is(module)) return false;
    py::object late_hook = get(scope, NAME("late_hook"));
    if (!late_hook.is_none() && !after_own_hooks) return true;
    bool in_backward = truth(scope, NAME("in_backward")),
         is_recorded = truth(scope, NAME("recorded"));
    py::object choice = get(scope, NAME("choice"));
    if (in_backward != in_backward_pass() || !is_routine(in_backward) ||
        truth(scope, NAME("compiled")) || truth(choice, NAME("closes_scope")))
      return false;
    Leaves leaves;
    leaves.key.add(EXIT);
    leaves.key.add_text(Py_TYPE(module.ptr())->tp_name);
    if (is_recorded && !flatten(result, leaves)) return false;

    PyList_SetSlice(recording_.scopes.ptr(), depth - 1, depth, nullptr);
    set(scope, NAME("frame"), py::none());
    set(scope, NAME("owner"), py::none());
    if (!late_hook.is_none()) call(late_hook, NAME("remove"));
    if (!is_recorded) return true;
    if (!kernels_.is_none()) leave_body(scope, leaves);
    Edge edge = edge_of(leaves, [&] { return call(native_, NAME("exit"), module, result); });
    Call leaving{edge.signature,
                 in_backward ? BACKWARD : FORWARD,
                 int(number(scope, NAME("module"))),
                 int(number(scope, NAME("call"))),
                 int(number(scope, NAME("place"))),
                 NONE,
                 in_backward ? RECOMPUTED : 0};
    int at = observer_.observe(leaving, EXIT, leaves.tensors, truth(choice, NAME("saved")), false);
    watch_edge(edge, leaves, at, scope, false);
    return true;
  }

  // None where a hook of Python's has to serve: on a leaf, or among the script's own hooks.
  py::object boundary_of(py::handle object, py::handle name, int at, py::handle scope) {
    if (!is_dense(object)) return py::none();
    const at::Tensor& tensor = THPVariable_Unpack(object.ptr());
    const auto& node = tensor.grad_fn();
    if (!node) return py::none();
    Identity identity{tensor.unsafeGetTensorImpl(), node->sequence_nr(), tensor.output_nr()};
    if (auto known = known_.find(identity); known != known_.end())
      return boundaries_[known->second].object;
    if (reinterpret_cast<THPVariable*>(object.ptr())->backward_hooks) return py::none();
    py::object around = last_of(recording_.scopes);
    py::object boundary =
        make(get(native_, NAME("boundary")), name, at, around ? around : py::none());
    node->add_tensor_pre_hook(
        std::make_unique<GradientHook>(boundaries_.size(), tensor.output_nr()));
    known_[identity] = boundaries_.size();
    boundaries_.push_back({boundary, to_python(scope)});
    return boundary;
  }

  void record_gradient(size_t number, const at::Tensor& gradient) {
    auto [boundary, seen_by] = Watched(boundaries_.at(number));
    if (!is_dense(gradient) || is_traced()) {
      call(native_, NAME("record_gradient"), boundary, seen_by, gradient);
      return;
    }
    Call looking = call_of(call(boundary, NAME("gradient_call"), seen_by));
    bool saved = truth(get(seen_by, NAME("choice")), NAME("saved"));
    observer_.observe_one(looking, BOUNDARY_GRADIENT, get(boundary, NAME("name")), gradient, saved);
  }

  void forget_boundaries() {
    GradientHook::current_round++;
    known_.clear();
    boundaries_.clear();
  }

 private:
  struct Leaves {
    Key key;
    Tensors tensors;
    int count = 0;
  };
  struct Edge {
    int signature;
    py::tuple names;
  };
  struct Watched {
    py::object object, seen_by;
  };
  using Identity = std::tuple<const c10::TensorImpl*, uint64_t, int64_t>;

  static bool is_traced() {
    return c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::Tracer);
  }

  bool is_routine(bool in_backward) const {
    return (in_backward || recording_.on_owner_thread()) && !is_traced() &&
           recording_.has_phase(in_backward ? BACKWARD : FORWARD);
  }

  py::object entry_of(py::handle module) {
    PyObject* entry = PyDict_GetItem(entries_.ptr(), owned(PyLong_FromVoidPtr(module.ptr())).ptr());
    bool is_known = entry && call(entry, NAME("module")).is(module);
    return is_known ? to_python(py::handle(entry)) : py::object();
  }

  // A global pre-hook is not handed them, but its caller has them.
  static py::object keyword_arguments(py::handle frame) {
    py::object locals = get(frame, NAME("f_locals"));
    return call(locals, NAME("get"), py::handle(NAME("kwargs").text));
  }

  // Says in the key all that `Flattened` would keep.
  bool flatten(py::handle value, Leaves& leaves) {
    PyObject* object = value.ptr();
    Key& key = leaves.key;
    if (++leaves.count > MOST_LEAVES) return false;
    if (is_tensor(value)) {
      if (!is_dense(value)) return false;
      leaves.tensors.push_back(THPVariable_Unpack(object));
      key.add(leaves.tensors.back().requires_grad() ? 'G' : 'T');
    } else if (value.is_none() || PyBool_Check(object)) {
      key.add(value.is_none() ? 'n' : object == Py_True ? 't' : 'f');
    } else if (PyTuple_CheckExact(object) || PyList_CheckExact(object)) {
      key.add('[', PySequence_Fast_GET_SIZE(object));
      for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(object); i++)
        if (!flatten(to_python(py::handle(PySequence_Fast_GET_ITEM(object, i))), leaves))
          return false;
    } else if (PyDict_CheckExact(object)) {
      key.add('{', PyDict_GET_SIZE(object));
      for (auto [name, item] : py::reinterpret_borrow<py::dict>(value))
        if (!PyUnicode_CheckExact(name.ptr()) || !flatten(name, leaves) || !flatten(item, leaves))
          return false;
    } else if (PyFloat_CheckExact(object)) {
      key.add('d', PyFloat_AS_DOUBLE(object));
    } else if (PyLong_CheckExact(object)) {
      int overflow = 0;
      key.add('i', PyLong_AsLongLongAndOverflow(object, &overflow));
      return !overflow;
    } else if (PyUnicode_CheckExact(object)) {
      if (!PyUnicode_IS_ASCII(object)) return false;
      key.add('s');
      key.add_text(text_of(value));
    } else {
      key.add('o');
      key.add_text(Py_TYPE(object)->tp_name);
      return is_opaque(value);
    }
    return true;
  }

  // Whether nothing is kept of it but its class's name.
  bool is_opaque(py::handle value) {
    py::handle type = py::type::handle_of(value);
    if (!opaque_.contains(type)) {
      if (opaque_.size() > 256) opaque_.clear();
      opaque_[type] = call(native_, NAME("is_opaque"), value);
    }
    return truth(opaque_[type]);
  }

  template <class Ask>
  Edge edge_of(Leaves& leaves, Ask&& ask) {
    leaves.key.add(at::GradMode::is_enabled());
    if (Edge* known = edges_.find(leaves.key)) return *known;
    py::tuple answer = ask();
    return edges_.add(leaves.key, {int(number(answer[0])), answer[1]});
  }

  // Like `UnseenKernels.enter` and `leave`, while no buffer waits for a kernel.
  void enter_body(py::handle scope, py::handle module, const Leaves& leaves) {
    py::list tensors = to_list<at::Tensor>(leaves.tensors);
    if (truth(kernels_, NAME("buffers")))
      return void(call(kernels_, NAME("enter"), scope, tensors));
    py::object name = get(py::type::handle_of(module), NAME("__name__"));
    py::list(get(kernels_, NAME("bodies")))
        .append(make(get(native_, NAME("body")), name, tensors, scope));
  }

  void leave_body(py::handle scope, const Leaves& leaves) {
    py::list bodies = get(kernels_, NAME("bodies"));
    py::object body = last_of(bodies);
    if (!body || !get(body, NAME("scope")).is(scope) || truth(kernels_, NAME("buffers")))
      return void(call(kernels_, NAME("leave"), scope, to_list<at::Tensor>(leaves.tensors)));
    PyList_SetSlice(bodies.ptr(), bodies.size() - 1, bodies.size(), nullptr);
    py::object last = get(body, NAME("last"));
    if (bodies.size() && number(last) != NONE) computed(last_of(bodies), last);
  }

  void watch_edge(const Edge& edge, const Leaves& leaves, int at, py::handle scope, bool entering) {
    for (size_t slot = 0; watches_edges_ && slot < leaves.tensors.size(); slot++) {
      if (!leaves.tensors[slot].requires_grad()) continue;
      py::object tensor = to_python(leaves.tensors[slot]), name = edge.names[slot];
      py::object boundary = boundary_of(tensor, name, at, scope);
      if (boundary.is_none()) boundary = call(twin_, NAME("boundary_of"), tensor, name, at, scope);
      call(boundary, NAME("passes"), scope, entering, recording_.scopes);
    }
  }

  static constexpr int MOST_LEAVES = 96;  // below both limits of capture/nested.py

  Recording& recording_;
  Observer& observer_;
  py::handle twin_, native_, kernels_, entries_;
  bool watches_edges_;
  Cache<Edge> edges_;
  py::dict opaque_;
  std::map<Identity, size_t> known_;
  std::vector<Watched> boundaries_;
};

}  // namespace trainprobe
