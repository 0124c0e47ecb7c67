// The twin of capture/step_records.py. It keeps records as the MessagePack that they are stored in.
#pragma once

#include "lock.h"

namespace trainprobe {

// As in schema/records.py and capture/journal.py.
constexpr int NONE = -1;
enum Phase { INPUT, PARAMETERS, FORWARD, BACKWARD, OPTIMIZER };
enum Kind { OPERATOR, ENTER, EXIT, PARAMETER, BUFFER, GRADIENT, BOUNDARY_GRADIENT };
enum Origin { COMPUTED, EXTERNAL, CARRIED, REREAD, REFRESHED, UNRECORDED, UNINITIALISED };
enum Flag { RECOMPUTED = 1, FAILED = 2 };
enum Keep { MENTION, FINGERPRINT, SAVE };

using Indices = c10::SmallVector<int, 6>;

struct Value {
  int spec, same = NONE, origin = COMPUTED, prior = NONE;
  Indices sources;
};

struct Call {
  int signature = NONE, phase = FORWARD, module = NONE, scope = NONE, place = NONE;
  int forward = NONE, flags = 0;
  Indices inputs, outputs;
};

// An array of records, whose length always takes 32 bits.
class Packed {
 public:
  uint32_t count = 0;

  void integer(int value) {
    if (-32 <= value && value < 128) return put(uint8_t(value), 0, 0);
    if (0 <= value && value < 65536) return put(0xcd, value, 2);
    put(0xd2, value, 4);
  }

  void array(size_t length) { length < 16 ? put(0x90 | length, 0, 0) : put(0xdd, length, 4); }

  void integers(const Indices& values) {
    array(values.size());
    for (int value : values) integer(value);
  }

  void binary(std::string_view data) {
    data.size() < 256 ? put(0xc4, data.size(), 1) : put(0xc5, data.size(), 2);
    bytes_.append(data.begin(), data.end());
  }

  void move_into(py::handle part, Name& field) {
    if (!count) return;
    for (int i = 0; i < 4; i++) bytes_[4 - i] = char(count >> 8 * i);
    static py::handle raw = py::object(py::module_::import("msgspec").attr("Raw")).release();
    set(part, field, raw(py::bytes(bytes_.data(), bytes_.size())));
    bytes_.resize(5);
    count = 0;
  }

 private:
  void put(uint8_t tag, uint32_t value, int width) {
    bytes_.push_back(char(tag));
    for (; width; width--) bytes_.push_back(char(value >> 8 * (width - 1)));
  }

  c10::SmallVector<char, 8> bytes_ = c10::SmallVector<char, 8>(5, '\xdd');
};

class StepRecords {
 public:
  Lock lock;
  int64_t step = 0;
  int call_count = 0;

  int add_value(Value value) {
    values_.push_back({std::move(value)});
    return values_taken_ + int(values_.size()) - 1;
  }

  int add_call(const Call& call) {
    // Trailing fields that hold their defaults are left out.
    int fields = call.flags ? 9 : call.forward != NONE ? 8 : call.outputs.empty() ? 6 : 7;
    calls_.count++;
    calls_.array(fields);
    for (int each : {call.signature, call.phase, call.module, call.scope, call.place})
      calls_.integer(each);
    calls_.integers(call.inputs);
    if (fields > 6) calls_.integers(call.outputs);
    if (fields > 7) calls_.integer(call.forward);
    if (fields > 8) calls_.integer(call.flags);
    return call_count++;
  }

  void add_fingerprint(int value, std::string_view fingerprint) {
    if (value < values_taken_) {
      late_.count++;
      late_.array(2);
      late_.integer(value);
      return late_.binary(fingerprint);
    }
    Waiting& waiting = values_.at(value - values_taken_);
    waiting.start = fingerprints_.size();
    waiting.length = fingerprint.size();
    fingerprints_.append(fingerprint);
  }

  void move_into(py::handle part) {
    for (const auto& [value, start, length] : values_) {
      int fields = value.prior != NONE        ? 6
                   : !value.sources.empty()   ? 5
                   : value.origin != COMPUTED ? 4
                   : value.same != NONE       ? 3
                                              : 1 + (length > 0);
      packed_values_.count++;
      packed_values_.array(fields);
      packed_values_.integer(value.spec);
      if (fields > 1) packed_values_.binary(std::string_view(fingerprints_).substr(start, length));
      if (fields > 2) packed_values_.integer(value.same);
      if (fields > 3) packed_values_.integer(value.origin);
      if (fields > 4) packed_values_.integers(value.sources);
      if (fields > 5) packed_values_.integer(value.prior);
    }
    values_taken_ += int(values_.size());
    values_.clear();
    fingerprints_.clear();
    packed_values_.move_into(part, NAME("values"));
    calls_.move_into(part, NAME("calls"));
    late_.move_into(part, NAME("fingerprints"));
  }

  void count_from_zero() { values_taken_ = call_count = 0; }

 private:
  struct Waiting {
    Value value;
    size_t start = 0, length = 0;  // in `fingerprints_`
  };

  std::vector<Waiting> values_;
  std::string fingerprints_;
  Packed packed_values_, calls_, late_;
  int values_taken_ = 0;
};

inline Indices indices_of(py::handle items) {
  Indices indices;
  for (py::handle item : items) indices.push_back(number(item));
  return indices;
}

inline Call call_of(py::handle call) {
  auto field = [&](Name& name) { return int(number(call, name)); };
  return {field(NAME("signature")),
          field(NAME("phase")),
          field(NAME("module")),
          field(NAME("scope")),
          field(NAME("place")),
          field(NAME("forward")),
          field(NAME("flags")),
          indices_of(get(call, NAME("inputs"))),
          indices_of(get(call, NAME("outputs")))};
}

inline void bind_step_records(py::module_& module) {
  py::class_<StepRecords>(module, "StepRecords", py::module_local())
      .def(py::init<>())
      .def_readonly("lock", &StepRecords::lock)
      .def_readwrite("step", &StepRecords::step)
      .def_readonly("call_count", &StepRecords::call_count)
      .def("add_value",
           [](StepRecords& self, py::handle value) {
             auto field = [&](Name& name) { return int(number(value, name)); };
             int index =
                 self.add_value({field(NAME("spec")), field(NAME("same")), field(NAME("origin")),
                                 field(NAME("prior")), indices_of(get(value, NAME("sources")))});
             self.add_fingerprint(index, std::string(py::bytes(get(value, NAME("fingerprint")))));
             return index;
           })
      .def("add_call", [](StepRecords& self, py::handle c) { return self.add_call(call_of(c)); })
      .def("add_fingerprint", &StepRecords::add_fingerprint)
      .def("move_into", &StepRecords::move_into)
      .def("count_from_zero", &StepRecords::count_from_zero);
}

}  // namespace trainprobe
