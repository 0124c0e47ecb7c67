// The twin of capture/memory.py, which says what each part means.
#pragma once

#include <map>

#include "step_records.h"

namespace trainprobe {

struct Layout {
  int spec;
  int64_t order, itemsize, extent, size;
};

inline Layout layout_of(py::handle layout) {
  return {int(number(layout, NAME("spec"))), number(layout, NAME("order")),
          number(layout, NAME("itemsize")), number(layout, NAME("extent")),
          number(layout, NAME("size"))};
}

// Nearly every operator makes a memory and a region, and they are freed in heaps, which is slow.
template <class T>
struct Recycling {
  using value_type = T;

  Recycling() = default;
  template <class Other>
  Recycling(const Recycling<Other>&) {}

  T* allocate(size_t) {
    if (spare().empty()) return static_cast<T*>(::operator new(sizeof(T)));
    return spare().pop_back_val();
  }

  void deallocate(T* block, size_t) {
    spare().size() < MOST_SPARE ? spare().push_back(block) : ::operator delete(block);
  }

#ifdef __SANITIZE_ADDRESS__
  static constexpr size_t MOST_SPARE = 0;  // or it could not see a use after a free
#else
  static constexpr size_t MOST_SPARE = 2048;
#endif

  static c10::SmallVector<T*, 1>& spare() {
    static auto* blocks = new c10::SmallVector<T*, 1>;
    return *blocks;
  }
};

// With the GIL, under which it must also be freed.
template <class T, class... Arguments>
std::shared_ptr<T> recycled(const Arguments&... arguments) {
  return std::allocate_shared<T>(Recycling<T>(), arguments...);
}

constexpr size_t MAX_FINGERPRINT = 360;  // MAX_BYTES in numerics/_kernel.c, or more

struct Region {
  int value, spec;
  int64_t start, end, size, order;
  bool taken = false, saved = false;
  c10::SmallVector<std::pair<int, int>, 2> aliases;
  c10::SmallVector<char, MAX_FINGERPRINT> bytes;

  Region(int value, int64_t start, const Layout& layout)
      : value(value),
        spec(layout.spec),
        start(start),
        end(start + layout.extent),
        size(layout.size),
        order(layout.order) {}

  std::string_view fingerprint() const { return {bytes.data(), bytes.size()}; }
  void set_fingerprint(std::string_view taken) { bytes.assign(taken.begin(), taken.end()); }
  bool is_dense() const { return size == end - start; }
  bool covers(int64_t from, int64_t to) const { return start <= from && to <= end && is_dense(); }
  bool touches(int64_t from, int64_t to) const { return start < to && from < end; }

  int alias(int of_spec) const {
    for (auto [known, alias] : aliases)
      if (known == of_spec) return alias;
    return NONE;
  }

  void add_alias(int of_spec, int alias) { aliases.emplace_back(of_spec, alias); }
};

using RegionPointer = std::shared_ptr<Region>;

class Memory {
 public:
  int64_t step;
  int background;  // NONE where Python has None
  bool computed, is_volatile;
  int64_t gradient_version = NONE;

  Memory(int64_t step, int background, bool computed, bool is_volatile)
      : step(step), background(background), computed(computed), is_volatile(is_volatile) {}

  int64_t key() const { return reinterpret_cast<intptr_t>(this); }
  bool is_written() const { return !writes_.empty(); }

  // The answer, as that of `add_region`, lasts until the memory next changes.
  const RegionPointer& find(int64_t start, int64_t order) const {
    static const RegionPointer none;
    auto found = position(regions_, start, order);
    return found == regions_.end() ? none : *found;
  }

  bool holds_garbage(int64_t start, int64_t end) const {
    auto covers = [&](const RegionPointer& write) { return write->covers(start, end); };
    return background == UNINITIALISED && std::none_of(writes_.begin(), writes_.end(), covers);
  }

  RegionPointer last_write(int64_t start, int64_t end) const {
    for (size_t i = writes_.size(); i--;)
      if (writes_[i]->touches(start, end)) return writes_[i];
    return nullptr;
  }

  void carry_into(int64_t next) {
    earlier_ = next == step + 1 ? std::move(regions_) : Regions();
    step = next;
    regions_.clear();
    writes_.clear();
    if (background != UNINITIALISED) background = computed ? CARRIED : EXTERNAL;
  }

  Value explain(int spec, int64_t start, int64_t order, int64_t end) const {
    Value value{spec, NONE, background};
    c10::SmallVector<const Region*, 4> touching;
    for (const auto& write : writes_) {
      if (!write->touches(start, end)) continue;
      touching.push_back(write.get());
      value.sources.push_back(write->value);
    }
    if (background == NONE || cover(touching, start, end)) {
      value.origin = REREAD;
    } else if (touching.empty()) {
      auto prior = position(earlier_, start, order);
      if (prior != earlier_.end()) value.prior = (*prior)->value;
    }
    return value;
  }

  const RegionPointer& add_region(int value, int64_t start, const Layout& layout) {
    if (regions_.size() >= MAX_REGIONS) regions_.erase(regions_.begin());
    auto region = recycled<Region>(value, start, layout);
    size_t at = position(regions_, start, layout.order) - regions_.begin();
    if (at == regions_.size()) regions_.emplace_back();
    return regions_[at] = std::move(region);
  }

  void add_write(const RegionPointer& region) { writes_.push_back(region); }

  void describe(const RegionPointer& region, int64_t capacity) {
    if (region->is_dense())
      drop(writes_,
           [&](const Region& w) { return region->start <= w.start && w.end <= region->end; });
    writes_.push_back(region);
    if (region->size >= capacity) {
      background = NONE;
      dropped_ = 0;
      return;
    }
    if (writes_.size() > MAX_REGIONS) {
      dropped_ += writes_.front()->size;
      writes_.erase(writes_.begin());
      if (background != UNINITIALISED) background = UNRECORDED;
    }
    if (background == UNINITIALISED && is_filled(capacity))
      background = dropped_ ? UNRECORDED : NONE;
  }

  void invalidate(int64_t start, int64_t end) {
    for (Regions* regions : {&regions_, &earlier_})
      drop(*regions, [&](const Region& region) { return region.touches(start, end); });
  }

  void forget(int origin) {
    for (Regions* regions : {&regions_, &earlier_, &writes_}) regions->clear();
    background = origin;
    computed = true;
    dropped_ = 0;
  }

 private:
  using Regions = c10::SmallVector<RegionPointer, 2>;
  static constexpr size_t MAX_REGIONS = 512;

  static Regions::const_iterator position(const Regions& regions, int64_t start, int64_t order) {
    return std::find_if(regions.begin(), regions.end(), [&](const RegionPointer& region) {
      return region->start == start && region->order == order;
    });
  }

  template <class Test>
  static void drop(Regions& regions, Test test) {
    auto is_dropped = [&](const RegionPointer& region) { return test(*region); };
    regions.erase(std::remove_if(regions.begin(), regions.end(), is_dropped), regions.end());
  }

  static bool cover(c10::SmallVectorImpl<const Region*>& writes, int64_t start, int64_t end) {
    std::sort(writes.begin(), writes.end(), [](auto* a, auto* b) { return a->start < b->start; });
    for (const Region* write : writes)
      if (write->start <= start && write->is_dense()) start = std::max(start, write->end);
    return start >= end && !writes.empty();
  }

  bool is_filled(int64_t capacity) const {
    int64_t total = dropped_;
    for (const auto& write : writes_) total += write->size;
    if (total < capacity) return false;
    std::map<std::pair<int64_t, int64_t>, int64_t> parts;
    for (const auto& write : writes_) parts[{write->start, write->end}] = write->size;
    total = dropped_;
    for (const auto& part : parts) total += part.second;
    return total >= capacity;
  }

  Regions regions_, writes_, earlier_;
  int64_t dropped_ = 0;
};

using MemoryPointer = std::shared_ptr<Memory>;

// A weak reference frees a storage's data with the storage, and keeps its address from being used
// again. So whoever frees a storage, on whichever thread, has nobody to tell.
class MemoryMap {
 public:
  // The answer lasts until the next `bind`.
  const MemoryPointer& find(const c10::StorageImpl* storage, int64_t step) {
    static const MemoryPointer none;
    auto found = watches_.find(storage);
    if (found == watches_.end()) return none;
    if (found->second.memory->step != step) found->second.memory->carry_into(step);
    return found->second.memory;
  }

  void bind(c10::StorageImpl* storage, MemoryPointer memory) {
    if (watches_.size() >= sweep_at_) sweep();
    Weak weak(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(storage));
    watches_.insert_or_assign(storage, Watch{std::move(weak), std::move(memory)});
  }

 private:
  using Weak = c10::weak_intrusive_ptr<c10::StorageImpl>;
  struct Watch {
    Weak storage = Weak(c10::intrusive_ptr<c10::StorageImpl>());
    MemoryPointer memory;
  };

  void sweep() {
    c10::SmallVector<const c10::StorageImpl*, 256> freed;
    for (const auto& [storage, watch] : watches_)
      if (watch.storage.expired()) freed.push_back(storage);
    for (const c10::StorageImpl* storage : freed) watches_.erase(storage);
    sweep_at_ = watches_.size() + watches_.size() / 2 + 64;
  }

  ska::flat_hash_map<const c10::StorageImpl*, Watch> watches_;
  size_t sweep_at_ = 0;
};

inline void bind_memory(py::module_& module) {
  auto origin_or_none = [](py::handle origin) {
    return origin.is_none() ? NONE : int(number(origin));
  };
  py::class_<Region, RegionPointer>(module, "Region", py::module_local())
      .def_readonly("value", &Region::value)
      .def_readonly("spec", &Region::spec)
      .def_readonly("start", &Region::start)
      .def_readonly("end", &Region::end)
      .def_readonly("size", &Region::size)
      .def_readwrite("taken", &Region::taken)
      .def_readwrite("saved", &Region::saved)
      .def_property(
          "fingerprint",
          [](const Region& self) { return py::bytes(self.bytes.data(), self.bytes.size()); },
          &Region::set_fingerprint)
      .def("covers", &Region::covers)
      .def("alias", &Region::alias)
      .def("add_alias", &Region::add_alias);
  py::class_<Memory, MemoryPointer>(module, "Memory", py::module_local())
      .def(py::init([=](int64_t step, py::handle background, bool computed, bool is_volatile) {
        return std::make_shared<Memory>(step, origin_or_none(background), computed, is_volatile);
      }))
      .def_readonly("step", &Memory::step)
      .def_readwrite("gradient_version", &Memory::gradient_version)
      .def_readwrite("computed", &Memory::computed)
      .def_readwrite("volatile", &Memory::is_volatile)
      .def_property_readonly("key", &Memory::key)
      .def_property_readonly("is_written", &Memory::is_written)
      .def("find", &Memory::find)
      .def("holds_garbage", &Memory::holds_garbage)
      .def("last_write", &Memory::last_write)
      .def("carry_into", &Memory::carry_into)
      .def("explain",
           [](const Memory& self, int64_t start, int64_t order, int64_t end) {
             Value value = self.explain(NONE, start, order, end);
             return py::make_tuple(value.origin, py::tuple(to_list<int>(value.sources)),
                                   value.prior);
           })
      .def("add_region",
           [](Memory& self, int value, int64_t start, py::handle layout) {
             return self.add_region(value, start, layout_of(layout));
           })
      .def("add_write", &Memory::add_write)
      .def("describe", &Memory::describe)
      .def("invalidate", &Memory::invalidate)
      .def("forget", [](Memory& self, py::handle origin) { self.forget(number(origin)); });
  // Python knows a storage by its `_cdata`.
  py::class_<MemoryMap>(module, "MemoryMap", py::module_local())
      .def(py::init<>())
      .def("find",
           [](MemoryMap& self, uintptr_t storage, int64_t step) {
             return self.find(reinterpret_cast<c10::StorageImpl*>(storage), step);
           })
      .def("bind", [](MemoryMap& self, uintptr_t storage, MemoryPointer memory) {
        self.bind(reinterpret_cast<c10::StorageImpl*>(storage), std::move(memory));
      });
}

}  // namespace trainprobe
