// The journal's lock. It is re-entrant, and costs nothing while it is free, since its own state is
// guarded by the GIL.
#pragma once

#include <chrono>
#include <thread>

#include "python.h"

namespace trainprobe {

class Lock {
 public:
  void acquire() {
    unsigned long thread = PyThread_get_thread_ident();
    while (depth_ && owner_ != thread) {
      PyThreadState* state = PyEval_SaveThread();
      std::this_thread::sleep_for(std::chrono::microseconds(50));
      PyEval_RestoreThread(state);
      if (PyErr_CheckSignals()) throw py::error_already_set();
    }
    owner_ = thread;
    depth_++;
  }

  void release() { depth_--; }

 private:
  unsigned long owner_ = 0;
  int depth_ = 0;
};

inline void bind_lock(py::module_& module) {
  py::class_<Lock>(module, "Lock", py::module_local())
      .def("__enter__", &Lock::acquire)
      .def("__exit__", [](Lock& self, const py::args&) { self.release(); });
}

}  // namespace trainprobe
