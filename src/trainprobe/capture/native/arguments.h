// An operator's arguments and results: as a key, and as a dispatch mode would be given them.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/DynamicTypes.h>
#include <torch/csrc/utils/tensor_memoryformats.h>

#include "python.h"

namespace torch::jit {
// Its header would double the time of the build.
TORCH_PYTHON_API pybind11::object toPyObject(c10::IValue value);
}  // namespace torch::jit

namespace trainprobe {

using Tensors = c10::SmallVector<at::Tensor, 6>;
using IValues = c10::ArrayRef<c10::IValue>;

// Python sees an undefined tensor as None, and a wrapped number as the number.
inline bool is_real_tensor(const c10::IValue& value) {
  return value.isTensor() && value.toTensor().defined() &&
         !value.toTensor().unsafeGetTensorImpl()->is_wrapped_number();
}

// A tracer is working out shapes, with its modes lifted.
inline bool is_symbolic(const c10::IValue& value) {
  if (value.isTensor()) return value.toTensor().unsafeGetTensorImpl()->has_symbolic_sizes_strides();
  if (!value.isList()) return value.isSymInt() || value.isSymFloat() || value.isSymBool();
  return std::any_of(value.toListRef().begin(), value.toListRef().end(), is_symbolic);
}

// Like `take_apart` in capture/torch/operator_traits.py. False for an argument that has no key.
inline bool take_apart(IValues values, Tensors& tensors, Key& key) {
  for (const c10::IValue& value : values) {
    if (is_real_tensor(value)) {
      tensors.push_back(value.toTensor());
      key.add(tensors.back().requires_grad() ? 'G' : 'T');
    } else if (value.isInt()) {
      key.add('i', value.toInt());
    } else if (value.isNone() || (value.isTensor() && !value.toTensor().defined())) {
      key.add('n');
    } else if (value.isList()) {
      key.add('[', value.toListRef().size());
      if (!take_apart(value.toListRef(), tensors, key)) return false;
    } else if (value.isBool()) {
      key.add('b', value.toBool());
    } else if (value.isDouble()) {
      key.add('d', value.toDouble());
    } else if (value.isTensor()) {
      const at::Tensor& number = value.toTensor();
      if (!number.is_cpu() || !number.has_storage() || !number.storage().data()) return false;
      key.add('w', number.scalar_type());
      key.add_text({static_cast<const char*>(number.const_data_ptr()), number.itemsize()});
    } else if (value.isString()) {
      key.add('s');
      key.add_text(value.toStringRef());
    } else if (value.isDevice()) {
      key.add('v', value.toDevice());
    } else if (value.isGenerator()) {
      key.add('g');
    } else {
      return false;
    }
  }
  return true;
}

// Adds the tensors in a result, and says in `key` where they lie.
inline void find_tensors(const c10::IValue& value, Tensors& tensors, Key& key) {
  key.add(is_real_tensor(value));
  if (is_real_tensor(value)) {
    tensors.push_back(value.toTensor());
  } else if (value.isList() || value.isTuple()) {
    IValues items = value.isList() ? value.toListRef() : value.toTupleRef().elements().asArrayRef();
    key.add('[', items.size());
    for (const c10::IValue& item : items) find_tensors(item, tensors, key);
  }
}

inline py::object python_argument(const c10::Argument& argument, const c10::IValue& value) {
  c10::TypePtr type = argument.real_type();
  if (auto optional = type->cast<c10::OptionalType>()) type = optional->getElementType();
  auto borrowed = [](auto* object) { return to_python(py::handle((PyObject*)object)); };
  if (value.isInt() && type->kind() == c10::TypeKind::ScalarTypeType)
    return borrowed(torch::getTHPDtype(value.toScalarType()));
  if (value.isInt() && type->kind() == c10::TypeKind::LayoutType)
    return borrowed(torch::getTHPLayout(value.toLayout()));
  if (value.isInt() && type->kind() == c10::TypeKind::MemoryFormatType)
    return borrowed(torch::utils::getTHPMemoryFormat(value.toMemoryFormat()));
  return torch::jit::toPyObject(value);
}

// Without the keywords and the last positional arguments that hold their defaults.
inline std::pair<py::tuple, py::dict> python_arguments(const c10::FunctionSchema& schema,
                                                       IValues values, StandIns& stand_ins) {
  const auto& arguments = schema.arguments();
  auto is_default = [&](size_t i) {
    return arguments[i].default_value() && *arguments[i].default_value() == values[i];
  };
  size_t keywords = values.size();
  while (keywords && arguments[keywords - 1].kwarg_only()) keywords--;
  size_t count = keywords;
  while (count && is_default(count - 1)) count--;
  py::tuple args(count);
  py::dict kwargs;
  for (size_t i = 0; i < count; i++)
    args[i] = python_argument(arguments[i], stand_ins.of(values[i]));
  for (size_t i = keywords; i < values.size(); i++)
    if (!is_default(i))
      kwargs[arguments[i].name().c_str()] = python_argument(arguments[i], stand_ins.of(values[i]));
  return {args, kwargs};
}

inline py::object python_result(IValues results, StandIns& stand_ins) {
  stand_ins.refresh();
  py::tuple items(results.size());
  for (size_t i = 0; i < results.size(); i++)
    items[i] = torch::jit::toPyObject(stand_ins.of(results[i]));
  if (results.size() > 1) return std::move(items);
  return results.empty() ? py::none() : py::object(items[0]);
}

inline py::list python_tensors(const Tensors& tensors, StandIns& stand_ins) {
  py::list items;
  for (const at::Tensor& tensor : tensors)
    items.append(owned(THPVariable_Wrap(stand_ins.of(tensor))));
  return items;
}

}  // namespace trainprobe
