// What the native parts know of a recording. Its state stays in Python: see capture/recording.py.
#pragma once

#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/graph_task.h>

#include "cuda_lanes.h"
#include "stack_frames.h"

namespace trainprobe {

inline bool in_backward_pass() { return torch::autograd::get_current_graph_task_id() != -1; }

// The handles are borrowed from `context`, which the recorder's Python object keeps alive.
class Recording {
 public:
  static inline int forks = 0;  // that have led to this process
  const py::handle context, state, journal, scopes, models;
  StepRecords& records;
  CudaLanes& lanes;
  StackFrames places;
  const int most_of_inputs, most_of_outputs;
  const unsigned long owner_thread;

  Recording(py::handle context, CudaLanes& lanes)
      : context(context),
        state(get(context, NAME("recording"))),
        journal(get(context, NAME("journal"))),
        scopes(get(state, NAME("scopes"))),
        models(get(context, NAME("models"))),
        records(get(journal, NAME("records")).cast<StepRecords&>()),
        lanes(lanes),
        places(get(context, NAME("places"))),
        most_of_inputs(number(context, NAME("most_of_inputs"))),
        most_of_outputs(number(context, NAME("most_of_outputs"))),
        owner_thread(get(state, NAME("owner_thread")).cast<unsigned long>()) {
    for (py::handle phase : state.attr("options").attr("phases")) phases_ |= 1 << number(phase);
    if (py::object supervision = journal.attr("supervision"); !supervision.is_none()) {
      is_supervised_ = true;
      only_nonfinite_ = truth(supervision.attr("supervisor").attr("only_nonfinite"));
    }
  }

  bool is_live() const { return truth(state, NAME("live")); }
  bool has_phase(int phase) const { return phases_ >> phase & 1; }
  // Whether a supervisor may want to hold a call's tensors.
  bool offers(bool nonfinite) const { return is_supervised_ && (nonfinite || !only_nonfinite_); }
  bool on_owner_thread() const { return PyThread_get_thread_ident() == owner_thread; }

  int add_call(const Call& added) {
    int index = records.add_call(added);
    if ((index + 1) % batch_calls_ == 0) call(journal, NAME("flush"));
    return index;
  }

  // Under the journal's lock. An error ends the recording, and not the training. What is no
  // Exception, such as a KeyboardInterrupt, passes.
  template <class Action>
  void guarded(Action&& action) {
    if (forks != forks_) return;  // the lock may be taken for good
    records.lock.acquire();
    auto unlock = c10::make_scope_exit([&] {
      lanes.launch();
      records.lock.release();
    });
    try {
      if (is_live()) action();
    } catch (py::error_already_set& error) {
      if (!error.matches(PyExc_Exception)) throw;
      if (error.trace()) PyException_SetTraceback(error.value().ptr(), error.trace().ptr());
      call(state, NAME("fail"), error.value());
    } catch (const std::exception& error) {
      call(state, NAME("fail"), py::handle(PyExc_RuntimeError)(error.what()));
    }
  }

 private:
  const int forks_ = forks, batch_calls_ = number(journal, NAME("batch_calls"));
  unsigned phases_ = 0;
  bool is_supervised_ = false, only_nonfinite_ = false;
};

}  // namespace trainprobe
