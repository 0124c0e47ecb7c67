// Keeps what Python has said of a list of things.
#pragma once

#include <c10/util/flat_hash_map.h>

#include <cstring>
#include <string_view>

namespace trainprobe {

// A digest of 128 bits, which stands for the list: comparing lists would cost a cache miss each.
class Key {
 public:
  template <class... Items>
  C10_ALWAYS_INLINE void add(const Items&... items) {
    static_assert(((sizeof items <= 8) && ...));
    (add_word(&items, sizeof items), ...);
  }

  void add_text(std::string_view text) {
    add(text.size());
    for (size_t at = 0; at < text.size(); at += 8)
      add_word(text.data() + at, std::min<size_t>(8, text.size() - at));
  }

  bool operator==(const Key&) const = default;
  struct Hash {
    size_t operator()(const Key& key) const { return key.first_; }
  };

 private:
  // For each word, a bijection of the state.
  C10_ALWAYS_INLINE void add_word(const void* data, size_t size) {
    uint64_t word = 0;
    std::memcpy(&word, data, size);
    first_ = mixed(first_ ^ word, 0xBF58476D1CE4E5B9u);
    second_ = mixed(second_ + word, 0xFF51AFD7ED558CCDu) ^ first_;
  }

  static uint64_t mixed(uint64_t z, uint64_t factor) {
    z = (z ^ z >> 32) * factor;
    return z ^ z >> 29;
  }

  uint64_t first_ = 0x9E3779B97F4A7C15u, second_ = 0x2545F4914F6CDD1Du;
};

// It is emptied when it is full: scalars and shapes may be new in every step.
template <class Item>
class Cache {
 public:
  // The answer lasts until the next `add`.
  Item* find(const Key& key) {
    auto found = items_.find(key);
    return found == items_.end() ? nullptr : &found->second;
  }

  Item& add(const Key& key, Item item) {
    if (items_.size() >= 20'000) items_.clear();
    return items_.insert_or_assign(key, std::move(item)).first->second;
  }

  void clear() { items_.clear(); }

 private:
  ska::flat_hash_map<Key, Item, Key::Hash> items_;
};

}  // namespace trainprobe
