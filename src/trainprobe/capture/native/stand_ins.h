// Shows tensors to Python without giving them a Python object.
//
// PyTorch makes a Parameter, or any other subclass, from an operator's fresh result, and refuses
// one that has an object already. And a thread that frees a tensor with one needs the GIL.
#pragma once

#include <torch/csrc/autograd/python_variable.h>

#include <map>

namespace trainprobe {

inline bool is_dense(const at::Tensor& tensor) {
  using K = c10::DispatchKey;
  constexpr c10::DispatchKeySet unusual({K::Python, K::Conjugate, K::Negative, K::ZeroTensor,
                                         K::Functionalize, K::Batched, K::FuncTorchBatched,
                                         K::FuncTorchGradWrapper, K::Sparse, K::SparseCsr,
                                         K::NestedTensor, K::Quantized, K::MkldnnCPU});
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  return (impl.key_set() & unusual).raw_repr() == 0 && impl.has_storage() && !impl.is_meta() &&
         !impl.has_symbolic_sizes_strides();
}

template <class Slot>
bool has_object(const Slot& slot) {
  if constexpr (requires { slot.load_pyobj(); })
    return slot.load_pyobj();
  else
    return slot._unchecked_untagged_pyobj();
}

// Another tensor on the same memory, or the tensor itself if it has an object or is not fresh.
// Python knows one without a storage by its object, so that is copied only if `even_unusual`.
inline at::Tensor stand_in(const at::Tensor& tensor, bool even_unusual = false) {
  c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  bool is_fresh = tensor.defined() && !has_object(*impl.pyobj_slot()) &&
                  !impl.is_wrapped_number() && !tensor.requires_grad() && !tensor.is_view();
  if (!is_fresh || !(even_unusual || is_dense(tensor))) return tensor;
  c10::impl::ExcludeDispatchKeyGuard no_modes(c10::DispatchKey::Python);
  return tensor.tensor_data();
}

// For one call, in which the same tensor must have the same stand-in.
class StandIns {
 public:
  at::Tensor of(const at::Tensor& tensor) {
    auto [found, is_new] = known_.try_emplace(tensor.unsafeGetTensorImpl());
    if (is_new) found->second = {tensor, stand_in(tensor)};
    return found->second.second;
  }

  c10::IValue of(const c10::IValue& value) {
    if (value.isTensor()) return of(value.toTensor());
    if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
    c10::impl::GenericList items(value.toList().elementType());
    for (const c10::IValue& item : value.toListRef()) items.push_back(of(item));
    return items;
  }

  // After an operator that may have changed a shape or a storage.
  void refresh() {
    for (auto& [impl, pair] : known_)
      if (!pair.second.is_same(pair.first))
        pair.second.unsafeGetTensorImpl()->shallow_copy_from(pair.first.getIntrusivePtr());
  }

 private:
  std::map<const c10::TensorImpl*, std::pair<at::Tensor, at::Tensor>> known_;
};

}  // namespace trainprobe
