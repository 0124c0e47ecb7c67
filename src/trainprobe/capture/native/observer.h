// Repeats `Context.observe` of capture/torch/context.py: calls that only look at tensors.
#pragma once

#include <numeric>

#include "arguments.h"
#include "values.h"

namespace trainprobe {

inline std::string_view text_of(py::handle text) {
  Py_ssize_t size = 0;
  const char* data = PyUnicode_AsUTF8AndSize(text.ptr(), &size);
  if (!data) throw py::error_already_set();
  return {data, size_t(size)};
}

inline bool is_dense(py::handle object) {
  // A subclass may hide its tensor from Python, as a lazy parameter does.
  return THPVariable_CheckExact(object.ptr()) && is_dense(THPVariable_Unpack(object.ptr()));
}

class Observer {
 public:
  Observer(Recording& recording, Values& values, py::handle native)
      : recording_(recording),
        values_(values),
        native_(native),
        sees_operators_(truth(recording.context, NAME("sees_operators"))) {}

  // `looking` has all but its inputs.
  int observe(Call& looking, int kind, c10::ArrayRef<at::Tensor> tensors, bool saved, bool afresh) {
    bool is_input =
        (kind == ENTER || kind == PARAMETER || kind == BUFFER) && looking.phase != OPTIMIZER;
    int keep = is_input ? recording_.most_of_inputs : recording_.most_of_outputs;
    if (keep && !saved) keep = FINGERPRINT;
    py::object shares = get(recording_.context, NAME("shares"));
    bool in_job = !shares.is_none();
    if (in_job && !sees_operators_ && values_.awaits_other_ranks())
      call(get(values_.twin, NAME("arrivals")), NAME("poll"));
    Name& method = in_job && kind != GRADIENT ? NAME("look") : NAME("read");
    values_.met_nonfinite = false;
    if (kind == BOUNDARY_GRADIENT) values_.meet_gradient(tensors[0]);
    for (const at::Tensor& tensor : tensors)
      looking.inputs.push_back(values_.read(tensor, keep, afresh || !sees_operators_, method));
    if (recording_.offers(values_.met_nonfinite))
      call(values_.twin, NAME("offer"), to_list(tensors), py::tuple());
    int index = recording_.add_call(looking);
    if (in_job && keep && (kind == ENTER || kind == EXIT) && !looking.flags)
      call(shares, NAME("add_edge"), index, to_list(tensors), to_list<int>(looking.inputs));
    return index;
  }

  // A call with one input, named "value".
  int observe_one(Call& looking, int kind, py::handle name, const at::Tensor& tensor, bool saved) {
    Key key;
    key.add(kind, tensor.requires_grad(), at::GradMode::is_enabled());
    key.add_text(text_of(name));
    int* known = signatures_.find(key);
    looking.signature =
        known ? *known
              : signatures_.add(key,
                                number(call(native_, NAME("value_signature"), kind, name, tensor)));
    return observe(looking, kind, tensor, saved, true);
  }

  py::list observe_each(py::handle kind, py::handle phase, py::list rows) {
    py::list found;
    for (py::handle each : rows) {
      auto row = py::reinterpret_borrow<py::tuple>(each);
      py::object tensor = row[3];
      if (!is_dense(tensor)) {
        found.append(call(recording_.context, NAME("observe_listed"), kind, phase, row));
        continue;
      }
      Call looking{NONE, int(number(phase)), int(number(row[0])), NONE, int(number(row[1]))};
      observe_one(looking, number(kind), row[2], THPVariable_Unpack(tensor.ptr()), truth(row[4]));
      found.append(to_python(looking.inputs[0]));
    }
    return found;
  }

  // Like capture/torch/update_samples.py, for a dense tensor on the host. None for any other.
  py::object sample(py::handle object) {
    if (!is_dense(object)) return py::none();
    const at::Tensor& tensor = THPVariable_Unpack(object.ptr());
    int64_t size = tensor.numel();
    if (!tensor.is_cpu() || !size) return py::none();
    // As in numerics/samples.py.
    int64_t stride = (size + SAMPLED - 1) / SAMPLED, count = 0, last = tensor.storage_offset();
    while (std::gcd(stride, size) > 1) stride++;
    for (int d = 0; d < tensor.dim(); d++) last += (tensor.size(d) - 1) * tensor.stride(d);
    if (!Values::lies_in_storage(tensor, (last + 1) * tensor.itemsize())) return py::none();
    float elements[SAMPLED];
    auto gather = [&](auto type, Name& dtype) {
      const auto* data = static_cast<const decltype(type)*>(tensor.const_data_ptr());
      bool is_contiguous = tensor.is_contiguous();
      for (int64_t index = 0; index < size; index += stride)
        elements[count++] = float(double(data[is_contiguous ? index : offset_of(tensor, index)]));
      py::bytes bytes(reinterpret_cast<char*>(elements), count * sizeof(float));
      return make(get(native_, NAME("sample")), values_.read(tensor, MENTION, false),
                  py::handle(dtype.text), size, bytes);
    };
    switch (tensor.scalar_type()) {
      case at::kFloat:
        return gather(float(), NAME("float32"));
      case at::kDouble:
        return gather(double(), NAME("float64"));
      case at::kHalf:
        return gather(at::Half(), NAME("float16"));
      case at::kBFloat16:
        return gather(at::BFloat16(), NAME("bfloat16"));
      default:
        return py::none();
    }
  }

  static constexpr int SAMPLED = 32;

 private:
  static int64_t offset_of(const at::Tensor& tensor, int64_t index) {
    int64_t offset = 0;
    for (int d = tensor.dim(); d--; index /= tensor.size(d))
      offset += index % tensor.size(d) * tensor.stride(d);
    return offset;
  }

  Recording& recording_;
  Values& values_;
  py::handle native_;
  bool sees_operators_;
  Cache<int> signatures_;
};

}  // namespace trainprobe
