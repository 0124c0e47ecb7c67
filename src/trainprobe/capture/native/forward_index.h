// The twin of capture/forward_index.py.
#pragma once

#include "step_records.h"

namespace trainprobe {

struct ForwardCall {
  int call = NONE, module = NONE, place = NONE;
  bool in_window = true;
};

class ForwardIndex {
 public:
  int64_t next_number;

  explicit ForwardIndex(int64_t sequence_number) : next_number(sequence_number) {}

  void add(int64_t number, int call, int module, int place, bool in_window) {
    starts_.push_back(next_number);
    calls_.push_back({call, module, place, in_window});
    next_number = number;
  }

  std::optional<ForwardCall> find(uint64_t sequence_number) const {
    int64_t number = std::min<uint64_t>(sequence_number, INT64_MAX);
    size_t after = std::upper_bound(starts_.begin(), starts_.end(), number) - starts_.begin();
    if (!after || number >= next_number) return std::nullopt;
    ForwardCall found = calls_[after - 1];
    if (after <= step_start_) found.call = NONE;
    return found;
  }

  void next_step() {
    starts_.erase(starts_.begin(), starts_.begin() + step_start_);
    calls_.erase(calls_.begin(), calls_.begin() + step_start_);
    step_start_ = starts_.size();
  }

 private:
  std::vector<int64_t> starts_;
  std::vector<ForwardCall> calls_;
  size_t step_start_ = 0;
};

inline void bind_forward_index(py::module_& module) {
  py::class_<ForwardCall>(module, "ForwardCall", py::module_local())
      .def_readonly("call", &ForwardCall::call)
      .def_readonly("module", &ForwardCall::module)
      .def_readonly("place", &ForwardCall::place)
      .def_readonly("in_window", &ForwardCall::in_window);
  py::class_<ForwardIndex>(module, "ForwardIndex", py::module_local())
      .def(py::init<int64_t>())
      .def_readonly("next_number", &ForwardIndex::next_number)
      .def("add", &ForwardIndex::add)
      .def("find", &ForwardIndex::find)
      .def("next_step", &ForwardIndex::next_step);
}

}  // namespace trainprobe
