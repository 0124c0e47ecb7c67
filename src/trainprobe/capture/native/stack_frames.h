// Repeats the walk of capture/stack_frames.py, and asks there for each stack that is new.
#pragma once

#include <frameobject.h>

#include "step_records.h"

namespace trainprobe {

inline py::object current_frame() {
  auto* frame = reinterpret_cast<PyObject*>(PyEval_GetFrame());
  return to_python(py::handle(frame ? frame : Py_None));
}

class StackFrames {
 public:
  explicit StackFrames(py::handle twin) : twin_(twin) {}

  // `reached` tells whether `stop` was on the stack.
  int capture(py::handle start, py::handle stop, int caller, bool* reached = nullptr) {
    Key key;
    key.add(caller);
    bool has_user = false;
    py::object each = to_python(start);
    while (each && !each.is_none() && !each.is(stop)) {
      auto* frame = reinterpret_cast<PyFrameObject*>(each.ptr());
      auto code = py::reinterpret_steal<py::object>((PyObject*)PyFrame_GetCode(frame));
      int role = role_of(code);
      if (role == LAST) break;
      if (role == USER) key.add(code.ptr(), PyFrame_GetLasti(frame)), has_user = true;
      each = py::reinterpret_steal<py::object>((PyObject*)PyFrame_GetBack(frame));
    }
    if (reached && !(*reached = each.is(stop))) return NONE;
    if (!has_user) return caller;
    if (int* place = stacks_.find(key)) return *place;
    return stacks_.add(key, number(call(twin_, NAME("capture"), start, stop, caller)));
  }

 private:
  enum Role { USER, HIDDEN, LAST };

  int role_of(py::handle code) {
    auto found = roles_.find(code.ptr());
    if (found != roles_.end()) return found->second;
    int role = number(call(twin_, NAME("role"), code));  // which keeps the code alive
    return roles_[code.ptr()] = role;
  }

  py::handle twin_;
  ska::flat_hash_map<PyObject*, int> roles_;
  Cache<int> stacks_;
};

}  // namespace trainprobe
