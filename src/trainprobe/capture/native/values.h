// Repeats capture/torch/values.py for dense tensors, on the same memories, and calls it for all
// other tensors and for saving.
#pragma once

#include <ATen/Parallel.h>

#include "memory.h"
#include "recording.h"

namespace trainprobe {

// In numerics/_kernel.c.
using Scan = size_t (*)(const void* data, int kind, int rank, const int64_t* shape,
                        const int64_t* strides, int threads, char* out);

class Values {
 public:
  // Whether a tensor that was met since it was cleared may hold a NaN or an Inf.
  bool met_nonfinite = false;

  Values(Recording& recording, py::handle native)
      : twin(get(recording.context, NAME("values"))),
        records_(recording.records),
        memories_(native.attr("storages").cast<MemoryMap&>()),
        lanes_(recording.lanes),
        native_(native),
        waiting_(twin.attr("arrivals").attr("waiting")),
        scan_(reinterpret_cast<Scan>(native.attr("scan_address").cast<uintptr_t>())) {}

  const py::handle twin;

  // `method` is "read" or "look", which differ only while another rank writes the tensor.
  int read(const at::Tensor& tensor, int keep, bool afresh, Name& method = NAME("read")) {
    auto site = locate(tensor);
    if (!site || (keep && is_in(waiting_, site->memory))) return ask(method, tensor, keep, afresh);
    Memory& memory = bound(*site, EXTERNAL);
    const Layout& layout = site->layout;
    const RegionPointer* region = &memory.find(site->start, layout.order);
    if (!*region) {
      Value value = memory.explain(layout.spec, site->start, layout.order, site->end());
      bool is_garbage = value.origin == UNINITIALISED;
      region = &new_region(*site, std::move(value));
      if (!is_garbage) memory.describe(*region, site->capacity());
    } else if (keep && (*region)->taken && (afresh || memory.is_volatile || site->is_shared())) {
      region = &look_again(*site, *region);
    }
    take(*site, *region, keep);
    return alias(*site, **region, REREAD);
  }

  int produced(const at::Tensor& tensor, int keep, const at::Tensor* base) {
    auto site = locate(tensor);
    if (!site) return ask(NAME("produced"), tensor, keep, base ? to_python(*base) : py::none());
    if (!site->memory) {
      bound(*site, NONE);
      const RegionPointer& region = new_region(*site, {site->layout.spec});
      site->memory->add_write(region);
      take(*site, region, keep);
      return region->value;
    }
    if (const RegionPointer& found = site->memory->find(site->start, site->layout.order))
      return alias(*site, *found, COMPUTED);
    int origin = site->holds_garbage() ? UNINITIALISED : COMPUTED;
    return new_region(*site, {site->layout.spec, NONE, origin})->value;
  }

  int allocated(const at::Tensor& tensor) {
    auto site = locate(tensor);
    if (!site) return ask(NAME("allocated"), tensor);
    bound(*site, NONE).forget(UNINITIALISED);
    return new_region(*site, {site->layout.spec, NONE, UNINITIALISED})->value;
  }

  int written(const at::Tensor& tensor, int keep, bool overwritten) {
    auto site = locate(tensor);
    if (!site) return ask(NAME("written"), tensor, keep, overwritten);
    Memory& memory = bound(*site, EXTERNAL);
    bool garbage = !overwritten && site->holds_garbage();
    memory.invalidate(site->start, site->end());
    memory.computed = true;
    const auto& region =
        new_region(*site, {site->layout.spec, NONE, garbage ? UNINITIALISED : COMPUTED});
    if (!garbage) memory.describe(region, site->capacity());
    take(*site, region, keep);
    return region->value;
  }

  void unrecorded(const at::Tensor& tensor, bool in_place) {
    auto site = locate(tensor);
    if (!site)
      call(twin, NAME("unrecorded"), tensor, in_place);
    else if (!site->memory)
      bound(*site, UNRECORDED);
    else if (in_place)
      site->memory->forget(UNRECORDED);
  }

  void distrust(const at::Tensor& tensor) {
    auto site = locate(tensor);
    if (!site)
      call(twin, NAME("distrust"), tensor);
    else if (site->memory)
      site->memory->is_volatile = true;
  }

  void meet_gradient(const at::Tensor& tensor) {
    auto site = locate(tensor);
    if (!site) return void(call(twin, NAME("meet_gradient"), tensor));
    int64_t seen = site->memory ? site->memory->gradient_version : NONE;
    int64_t version = tensor.is_inference() ? 0 : tensor._version();
    if (seen != NONE && seen != version) site->memory = nullptr;
    bound(*site, EXTERNAL).gradient_version = version;
  }

  bool awaits_other_ranks() const { return PyDict_GET_SIZE(waiting_.ptr()); }

  // `table` goes by memories' keys.
  bool may_be_in(py::handle table, const at::Tensor& tensor) {
    return !is_dense(tensor) || is_in(table, memory_of(tensor));
  }

  bool may_be_awaited(const at::Tensor& tensor) { return may_be_in(waiting_, tensor); }

  static bool lies_in_storage(const at::Tensor& tensor, int64_t end) {
    const c10::Storage& storage = tensor.storage();
    return !tensor.numel() || (storage.data() && end <= int64_t(storage.nbytes()));
  }

 private:
  struct Geometry {
    Layout layout;
    int kind;  // NONE unless the C kernel reads it
    bool is_cuda;
  };

  struct Site : Geometry {
    Key key;
    const at::Tensor& tensor;
    int64_t start;
    Memory* memory;  // lives as long as the tensor

    bool is_on_host() const { return kind != NONE; }
    int64_t end() const { return start + layout.extent; }
    int64_t capacity() const { return tensor.storage().nbytes(); }
    bool is_shared() const { return is_on_host() && !tensor.storage().resizable(); }
    bool holds_garbage() const { return memory->holds_garbage(start, end()); }
  };

  template <class... Arguments>
  int ask(Name& method, const Arguments&... arguments) {
    met_nonfinite = true;
    return number(call(twin, method, arguments...));
  }

  static bool is_in(py::handle table, const Memory* memory) {
    return memory && PyDict_GET_SIZE(table.ptr()) && table.contains(to_python(memory->key()));
  }

  Memory* memory_of(const at::Tensor& tensor) {
    return memories_.find(tensor.storage().unsafeGetStorageImpl(), records_.step).get();
  }

  std::optional<Site> locate(const at::Tensor& tensor) {
    if (!is_dense(tensor)) return std::nullopt;
    Key key;
    key.add(tensor.scalar_type(), tensor.device());
    for (at::IntArrayRef numbers : {tensor.sizes(), tensor.strides()})
      for (int64_t each : numbers) key.add(each);
    const Geometry* known = geometries_.find(key);
    if (!known) {
      py::tuple answer = call(native_, NAME("geometry"), tensor);
      known =
          &geometries_.add(key, {layout_of(answer[0]), int(number(answer[1])), truth(answer[2])});
    }
    if (known->kind == NONE && !known->is_cuda && tensor.is_cpu()) return std::nullopt;
    int64_t start = tensor.storage_offset() * known->layout.itemsize;
    return Site{*known, key, tensor, start, memory_of(tensor)};
  }

  Memory& bound(Site& site, int background) {
    if (!site.memory) {
      auto memory = recycled<Memory>(records_.step, background, background != EXTERNAL, false);
      site.memory = memory.get();
      memories_.bind(site.tensor.storage().unsafeGetStorageImpl(), std::move(memory));
    }
    return *site.memory;
  }

  const RegionPointer& new_region(const Site& site, Value value) {
    return site.memory->add_region(records_.add_value(std::move(value)), site.start, site.layout);
  }

  int alias(const Site& site, Region& region, int origin) {
    int spec = site.layout.spec;
    if (spec == region.spec) return region.value;
    if (int known = region.alias(spec); known != NONE) return known;
    Value value{spec, region.value, origin};
    if (origin != COMPUTED) value.sources.push_back(region.value);
    region.add_alias(spec, records_.add_value(std::move(value)));
    return region.aliases.back().second;
  }

  const RegionPointer& look_again(const Site& site, const RegionPointer& old) {
    char buffer[MAX_FINGERPRINT];
    std::string_view fingerprint = site.is_on_host() ? scan(site, buffer) : "";
    if (site.is_on_host() && fingerprint == old->fingerprint()) return old;
    Value value{site.layout.spec, NONE, REFRESHED, NONE, {old->value}};
    site.memory->invalidate(old->start, old->end);
    const RegionPointer& region = new_region(site, std::move(value));
    if (!fingerprint.empty()) store(*region, fingerprint);
    if (!site.holds_garbage()) site.memory->describe(region, site.capacity());
    return region;
  }

  void take(const Site& site, const RegionPointer& region, int keep) {
    if (!keep) return;
    if (!region->taken && site.is_on_host()) {
      char buffer[MAX_FINGERPRINT];
      store(*region, scan(site, buffer));
    }
    if (!region->taken && site.is_cuda) region->taken = launch(site, region->value);
    if (!region->taken || (keep == SAVE && !region->saved))
      call(twin, NAME("keep"), site.tensor, py::cast(region), keep);
    std::string_view fingerprint = region->fingerprint();
    met_nonfinite |= fingerprint.size() > FLAGS_AT && fingerprint[FLAGS_AT] & HAS_NONFINITE;
  }

  bool launch(const Site& site, int value) {
    const auto* route = routes_.find(site.key);
    if (!route) {
      py::object answer = call(native_, NAME("cuda_route"), site.tensor);
      if (answer.is(py::ellipsis())) return false;
      route = &routes_.add(site.key,
                           answer.is_none() ? nullptr : answer.cast<std::shared_ptr<CudaRoute>>());
    }
    if (!*route || !lanes_.add(value, site.tensor, **route)) return false;
    if (lanes_.count % 256 == 0) call(twin, NAME("collect_if_due"));
    return true;
  }

  void store(Region& region, std::string_view fingerprint) {
    region.taken = true;
    region.set_fingerprint(fingerprint);
    if (!fingerprint.empty()) records_.add_fingerprint(region.value, fingerprint);
  }

  // Empty if the storage has been freed, as sharded training does.
  std::string_view scan(const Site& site, char* out) {
    const at::Tensor& tensor = site.tensor;
    if (!lies_in_storage(tensor, site.end())) return "";
    const char* data = static_cast<const char*>(tensor.storage().data());
    if (data) data += site.start;
    std::optional<py::gil_scoped_release> released;
    if (tensor.numel() >= RELEASE_GIL) released.emplace();
    return {out, scan_(data, site.kind, tensor.dim(), tensor.sizes().data(),
                       tensor.strides().data(), released ? at::get_num_threads() : 1, out)};
  }

  // As in numerics/_kernel.c.
  static constexpr size_t FLAGS_AT = 8;
  static constexpr int HAS_NONFINITE = 1, RELEASE_GIL = 1 << 18;

  StepRecords& records_;
  MemoryMap& memories_;
  CudaLanes& lanes_;
  py::handle native_, waiting_;
  Scan scan_;
  Cache<Geometry> geometries_;
  Cache<std::shared_ptr<CudaRoute>> routes_;  // null where the CUDA kernel cannot serve
};

}  // namespace trainprobe
