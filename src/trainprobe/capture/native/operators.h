// Repeats `begin` and `finish` of capture/torch/operators.py for routine forms, and calls them for
// the rest. What an operator reads and writes is always Python's answer, asked once.
#pragma once

#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include "arguments.h"
#include "forward_index.h"
#include "values.h"

namespace trainprobe {

struct Operator {
  std::string name;
  py::object object, traits;
  bool silent, is_routine, is_copy, may_become_subclass, is_view, allocates, makes_buffer,
      may_make_buffer;
  bool recorded, saved;
  Indices opaque;  // of its results
  bool is_standard = name.starts_with("aten::");
};

struct Form {
  py::object object, signature;
  bool is_routine, is_tracked, writes_tracked;
  Indices written;
  c10::SmallVector<bool, 8> unread;
  c10::SmallVector<std::pair<Key, int>, 1> signatures;  // by the shape of the results
};

// Like `UnseenKernels.computed`.
constexpr int LATEST_RESULTS = 4;
inline void computed(py::handle body, py::handle value) {
  py::list results = get(body, NAME("results"));
  results.append(value);
  if (results.size() > LATEST_RESULTS) PyList_SetSlice(results.ptr(), 0, 1, nullptr);
  set(body, NAME("last"), value);
}

struct Begun {
  py::object in_python;  // if Python has begun it, and then nothing else is set
  std::shared_ptr<Operator> op;
  std::shared_ptr<Form> form;
  Tensors tensors;
  StandIns stand_ins;
  py::object frame;
  Call call;
  bool in_window = false, selected = false;
  int keep = MENTION;

  // Whether handing over the GIL would take about as long as the operator. It waits for nothing.
  bool is_brief() const {
    auto is_small = [](const at::Tensor& t) {
      return t.is_cpu() && is_dense(t) && t.numel() <= 1 << 14;
    };
    return !tensors.empty() && op->is_standard &&
           (op->is_view || std::all_of(tensors.begin(), tensors.end(), is_small));
  }
};

class Operators {
 public:
  Operators(Recording& recording, Values& values, py::handle twin, py::handle native)
      : recording_(recording),
        values_(values),
        twin_(twin),
        native_(native),
        kernels_(get(twin, NAME("kernels"))),
        bodies_(get(kernels_, NAME("bodies"))),
        transfers_(get(twin, NAME("transfers"))),
        links_(get(twin, NAME("links"))),
        recomputed_(get(links_, NAME("recomputed"))),
        forward_(get(links_, NAME("forward")).cast<ForwardIndex&>()),
        is_windowed_(truth(twin, NAME("is_windowed"))) {}

  void choose_again() {
    operators_.clear();
    forms_.clear();
  }

  // Whether `finish` or `fail` is to follow.
  bool begin(const c10::OperatorHandle& handle, IValues arguments, Begun& begun) {
    if (truth(twin_, NAME("paused"))) return false;
    const Operator& op = *(begun.op = operator_of(handle));
    if (op.silent || std::any_of(arguments.begin(), arguments.end(), is_symbolic)) return false;
    bool in_backward = in_backward_pass(), grad_enabled = at::GradMode::is_enabled();
    py::object scope = last_of(recording_.scopes);
    if (scope && truth(scope, NAME("in_backward")) != in_backward) scope = py::object();
    begun.frame = current_frame();
    Key key;
    key.add(begun.op.get(), grad_enabled);
    bool is_routine = op.is_routine && take_apart(arguments, begun.tensors, key) &&
                      !truth(transfers_, NAME("was_pickling")) &&
                      !(op.is_copy && values_.awaits_other_ranks() && !begun.tensors.empty() &&
                        values_.may_be_awaited(begun.tensors[0])) &&
                      !(in_backward && !scope && !find_node());
    if (is_routine) begun.form = form_of(handle, arguments, begun, key, grad_enabled);
    if (!is_routine || !begun.form->is_routine) {
      begun.tensors.clear();
      auto [args, kwargs] = python_arguments(handle.schema(), arguments, begun.stand_ins);
      begun.in_python = call(twin_, NAME("begin"), op.object, args, kwargs, begun.frame);
      return !begun.in_python.is_none();
    }
    if (!op.is_view) look_for_kernels(begun);
    py::object choice = situate(begun, scope, in_backward, grad_enabled);
    begun.selected = begun.in_window && op.recorded && truth(choice, NAME("recorded")) &&
                     recording_.has_phase(begun.call.phase);
    if (!begun.selected) return true;
    int keep = op.saved || truth(choice, NAME("saved")) ? SAVE : FINGERPRINT;
    for (size_t slot = 0; slot < begun.tensors.size(); slot++) {
      bool is_kept = recording_.most_of_inputs && !begun.form->unread[slot];
      begun.call.inputs.push_back(
          values_.read(begun.tensors[slot], is_kept ? keep : MENTION, false));
    }
    begun.keep = recording_.most_of_outputs ? keep : MENTION;
    return true;
  }

  void finish(Begun& begun, IValues results) {
    c10::IValue copy;
    if (begun.op->may_become_subclass && !is_dense(results.at(0).toTensor()))
      results = copy = stand_in(results[0].toTensor(), true);
    if (begun.in_python) {
      call(twin_, NAME("finish"), begun.in_python, python_result(results, begun.stand_ins));
      return;
    }
    const Operator& op = *begun.op;
    Key shape;
    Tensors returned;
    c10::SmallVector<bool, 6> opaque;
    for (size_t i = 0; i < results.size(); i++) {
      find_tensors(results[i], returned, shape);
      bool is_listed = std::count(op.opaque.begin(), op.opaque.end(), int(i));
      opaque.resize(returned.size(), is_listed && (results.size() > 1 || results[i].isTensor()));
    }
    int index = NONE;
    if (begun.selected) {
      values_.met_nonfinite = false;
      add_outputs(begun, returned, opaque, shape);
      begun.call.signature = signature_of(begun, results, shape);
      index = recording_.add_call(begun.call);
      if (!begun.call.outputs.empty()) tell_kernels(begun, results);
      if (!op.is_view && recording_.offers(values_.met_nonfinite))
        call(twin_, NAME("offer"), begun.form->object,
             python_tensors(begun.tensors, begun.stand_ins),
             python_result(results, begun.stand_ins));
    } else if (!op.is_view) {
      for (int slot : begun.form->written) values_.unrecorded(begun.tensors[slot], true);
      for (const at::Tensor& tensor : returned) values_.unrecorded(tensor, false);
    }
    link_new_nodes(index, begun);
  }

  void fail(Begun& begun, py::handle error) {
    if (begun.in_python) {
      call(twin_, NAME("keep_failure"), begun.in_python, error);
    } else if (begun.selected) {
      begun.call.flags |= FAILED;
      begun.call.signature =
          number(call(twin_, NAME("signature_of"), begun.form->object, py::tuple()));
      call(twin_, NAME("note_error"), error, recording_.add_call(begun.call));
    }
  }

 private:
  std::shared_ptr<Operator> operator_of(const c10::OperatorHandle& handle) {
    const c10::OperatorName& name = handle.operator_name();
    // A library that is unloaded may leave its operator's address to another.
    auto found = operators_.find(&name);
    if (found != operators_.end() && found->second->name == name.name) return found->second;
    py::object traits =
        call(native_, NAME("traits"), py::str(name.name), py::str(name.overload_name));
    py::object choice = traits.attr("choice");
    auto has = [&](const char* trait) { return truth(traits.attr(trait)); };
    auto op = std::make_shared<Operator>(Operator{
        name.name, traits.attr("operator"), traits, has("silent"),
        truth(call(native_, NAME("is_routine"), traits)), name.name == "aten::copy_",
        name.name == "aten::detach" || name.name == "aten::alias", has("is_view"), has("allocates"),
        has("makes_buffer"), has("may_make_buffer"), truth(choice.attr("recorded")),
        truth(choice.attr("saved")), indices_of(traits.attr("opaque"))});
    if (found != operators_.end()) forms_.clear();
    return operators_[&name] = op;
  }

  std::shared_ptr<Form> form_of(const c10::OperatorHandle& handle, IValues arguments, Begun& begun,
                                const Key& key, bool grad_enabled) {
    if (auto* known = forms_.find(key)) return *known;
    auto [args, kwargs] = python_arguments(handle.schema(), arguments, begun.stand_ins);
    py::tuple answer = call(twin_, NAME("form_of"), begun.op->traits, args, kwargs, grad_enabled);
    auto form = std::make_shared<Form>();
    form->object = answer[0];
    form->signature = form->object.attr("signature");
    size_t count = py::len(form->signature.attr("inputs"));
    form->is_routine = count == begun.tensors.size() && !truth(form->object.attr("may_land_later"));
    form->is_tracked = grad_enabled && truth(form->signature.attr("requires_grad"));
    form->writes_tracked = truth(form->object.attr("writes_tracked"));
    form->written = indices_of(form->signature.attr("written"));
    form->unread.resize(count);
    for (int slot : indices_of(form->signature.attr("unread"))) form->unread[slot] = true;
    return forms_.add(key, form);
  }

  void look_for_kernels(Begun& begun) {
    py::object buffers = get(kernels_, NAME("buffers"));
    auto is_buffer = [&](const at::Tensor& tensor) { return values_.may_be_in(buffers, tensor); };
    if (truth(buffers) && std::any_of(begun.tensors.begin(), begun.tensors.end(), is_buffer))
      call(twin_, NAME("look_for_kernels"), begun.form->object,
           python_tensors(begun.tensors, begun.stand_ins));
  }

  // Finds the forward call behind the running node. False if Python has to.
  bool find_node() {
    if (PyDict_GET_SIZE(recomputed_.ptr())) return find_recomputed_node();
    auto node = torch::autograd::get_current_node();
    auto* leaf = dynamic_cast<torch::autograd::AccumulateGrad*>(node.get());
    behind_ = {};
    if (leaf)
      behind_ = call_of_leaf(leaf->variable);
    else if (node)
      behind_ = forward_.find(node->sequence_nr()).value_or(ForwardCall());
    return !truth(twin_, NAME("has_compiled")) ||
           (behind_.place >= NONE && !(node && node->name() == "CompiledFunctionBackward"));
  }

  ForwardCall call_of_leaf(const at::Tensor& leaf) {
    py::object owners = get(recording_.models, NAME("owners"));
    py::handle entry =
        PyDict_GetItem(owners.ptr(), owned(PyLong_FromVoidPtr(to_python(leaf).ptr())).ptr());
    if (!entry) return {NONE, NONE, NONE, !is_windowed_};
    return {NONE, int(number(entry, NAME("index"))), int(number(entry, NAME("place"))),
            !is_windowed_};
  }

  bool find_recomputed_node() {
    if (truth(twin_, NAME("has_compiled"))) return false;
    behind_ = forward_call_of(call(twin_, NAME("forward_call"), at::GradMode::is_enabled()));
    return true;
  }

  static ForwardCall forward_call_of(py::handle found) {
    return {int(number(found, NAME("call"))), int(number(found, NAME("module"))),
            int(number(found, NAME("place"))), truth(found, NAME("in_window"))};
  }

  // Returns the module's choice.
  py::object situate(Begun& begun, py::handle scope, bool in_backward, bool grad_enabled) {
    Call& placed = begun.call;
    py::handle state = recording_.state;
    if (scope) {
      placed.phase = in_backward ? BACKWARD : FORWARD;
      placed.flags = in_backward ? RECOMPUTED : 0;
      placed.module = number(scope, NAME("module"));
      placed.scope = number(scope, NAME("call"));
      placed.place = recording_.places.capture(begun.frame, get(scope, NAME("frame")),
                                               number(scope, NAME("place")));
      begun.in_window = in_backward || truth(state, NAME("in_window"));
      return get(scope, NAME("choice"));
    }
    if (!in_backward) {
      placed.phase = phase_outside_modules(begun, grad_enabled);
      placed.place = recording_.places.capture(begun.frame, py::none(), NONE);
      begun.in_window = truth(state, NAME("in_window"));
      return get(get(state, NAME("selection")), NAME("outside"));
    }
    set(state, NAME("outside_phase"), get(native_, NAME("backward")));
    placed.phase = BACKWARD;
    placed.flags = grad_enabled ? RECOMPUTED : 0;
    placed.module = behind_.module;
    placed.forward = behind_.call;
    begun.in_window = behind_.in_window;
    placed.place = recording_.places.capture(begun.frame, py::none(), behind_.place);
    if (placed.module == NONE) return get(get(state, NAME("selection")), NAME("outside"));
    return get(py::object(py::list(get(recording_.models, NAME("by_index")))[placed.module]),
               NAME("choice"));
  }

  int phase_outside_modules(Begun& begun, bool grad_enabled) {
    if (truth(recording_.state, NAME("in_optimizer"))) return OPTIMIZER;
    int phase = number(recording_.state, NAME("outside_phase"));
    if (phase != BACKWARD) return begun.form->is_tracked ? FORWARD : phase;
    return number(call(twin_, NAME("phase_outside_modules"), begun.form->signature,
                       python_tensors(begun.tensors, begun.stand_ins), grad_enabled));
  }

  // `results` gains the tensors that are written and not returned.
  void add_outputs(Begun& begun, Tensors& results, c10::SmallVectorImpl<bool>& opaque, Key& shape) {
    const Form& form = *begun.form;
    const Operator& op = *begun.op;
    // Each written tensor, with its last slot. A foreach operator has thousands.
    std::unordered_map<const c10::TensorImpl*, int> many;
    auto impl = [&](int slot) { return begun.tensors[slot].unsafeGetTensorImpl(); };
    if (form.written.size() > 1)
      for (int slot : form.written) many[impl(slot)] = slot;
    auto slot_of = [&](const at::Tensor& tensor) {
      if (form.written.empty()) return NONE;
      if (form.written.size() == 1)
        return impl(form.written[0]) == tensor.unsafeGetTensorImpl() ? form.written[0] : NONE;
      auto found = many.find(tensor.unsafeGetTensorImpl());
      return found == many.end() ? NONE : found->second;
    };
    if (!form.written.empty()) {
      c10::SmallVector<bool, 16> is_listed(begun.tensors.size(), false);
      for (const at::Tensor& tensor : results)
        if (int slot = slot_of(tensor); slot != NONE) is_listed[slot] = true;
      for (int first : form.written) {
        int slot = slot_of(begun.tensors[first]);
        if (std::exchange(is_listed[slot], true)) continue;
        results.push_back(begun.tensors[slot]);
        shape.add(slot);
      }
      opaque.resize(results.size(), false);
    }
    const at::Tensor* base = op.is_view && !begun.tensors.empty() ? &begun.tensors[0] : nullptr;
    for (size_t i = 0; i < results.size(); i++) {
      const at::Tensor& tensor = results[i];
      int slot = slot_of(tensor);
      begun.call.outputs.push_back(opaque[i] || op.allocates ? values_.allocated(tensor)
                                   : slot != NONE
                                       ? values_.written(tensor, begun.keep, form.unread[slot])
                                       : values_.produced(tensor, begun.keep, base));
      if (op.makes_buffer) values_.distrust(tensor);
    }
  }

  int signature_of(Begun& begun, IValues results, const Key& shape) {
    Form& form = *begun.form;
    for (const auto& [known, index] : form.signatures)
      if (known == shape) return index;
    py::object index = call(native_, NAME("signature"), form.object,
                            python_tensors(begun.tensors, begun.stand_ins),
                            python_result(results, begun.stand_ins));
    return form.signatures.emplace_back(shape, number(index)).second;
  }

  void tell_kernels(Begun& begun, IValues results) {
    py::object body = last_of(bodies_);
    if (body && begun.op->may_make_buffer) {
      call(twin_, NAME("offer_buffer"), begun.op->traits, python_result(results, begun.stand_ins),
           begun.frame);
    } else if (body && !begun.op->is_view) {
      computed(body, to_python(begun.call.outputs[0]));
    }
  }

  void link_new_nodes(int index, Begun& begun) {
    int64_t next = at::sequence_number::peek();
    ForwardIndex* nodes = &forward_;
    py::object held;
    if (!recording_.on_owner_thread()) {
      if (!(begun.call.flags & RECOMPUTED)) return;
      held = call(links_, NAME("index_here"), true, next - 1);
      nodes = held.cast<ForwardIndex*>();
    }
    if (next <= nodes->next_number) return;
    if (begun.form->writes_tracked)
      for (int slot : begun.form->written) next += 2 * begun.tensors[slot].is_view();
    nodes->add(next, index, begun.call.module, begun.call.place, begun.in_window);
  }

  Recording& recording_;
  Values& values_;
  py::handle twin_, native_, kernels_, bodies_, transfers_, links_, recomputed_;
  ForwardIndex& forward_;
  bool is_windowed_;
  ska::flat_hash_map<const c10::OperatorName*, std::shared_ptr<Operator>> operators_;
  Cache<std::shared_ptr<Form>> forms_;
  ForwardCall behind_;
};

}  // namespace trainprobe
