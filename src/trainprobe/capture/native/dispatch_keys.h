// The two dispatch keys at which the recorder sits. PyTorch defines both, and has no kernels there.
//
// A dispatch mode makes PyTorch take other routes through some operators, which round otherwise.
// A key that is only included on the thread does not.
#pragma once

#include <c10/core/impl/LocalDispatchKeySet.h>

namespace trainprobe {

// Below autograd and autocast, beside the modes: it sees the operators that a mode would.
constexpr auto RECORDING_KEY = c10::DispatchKey::Fake;
// Above autograd. An operator on a tensor subclass, or under a mode, goes from here to the twin.
constexpr auto ROUTING_KEY = c10::DispatchKey::DeferredInit;
constexpr c10::DispatchKeySet OWN_KEYS({RECORDING_KEY, ROUTING_KEY});

constexpr c10::DispatchKeySet below(c10::DispatchKey key) {
  return {c10::DispatchKeySet::FULL_AFTER, key};
}

// For this thread. Returns whether they were included.
inline bool include_keys(bool included) {
  bool was_included = c10::impl::tls_is_dispatch_key_included(RECORDING_KEY);
  for (auto key : {RECORDING_KEY, ROUTING_KEY})
    c10::impl::tls_set_dispatch_key_included(key, included);
  return was_included;
}

}  // namespace trainprobe
