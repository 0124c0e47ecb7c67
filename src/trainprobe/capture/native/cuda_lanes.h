// Launches fingerprint.cu on the stream that is current, and never waits for it. A tensor is held
// only until the launch, which comes before the recorder hands back to the training.
#pragma once

#include <map>

#include "cuda_batch.h"
#include "python.h"

namespace trainprobe {

// A `Kernel` of device/cuda_scans.py: fingerprint.cu, loaded on one device.
class CudaKernel {
 public:
  explicit CudaKernel(py::handle twin)
      : twin(to_python(twin)), threads_(number(twin.attr("threads"))) {
    auto address = [&](const char* name, auto& target) {
      using Pointer = std::remove_reference_t<decltype(target)>;
      target = reinterpret_cast<Pointer>(twin.attr("addresses")[name].cast<uintptr_t>());
    };
    address("context", context_), address("scan", scan), address("gather", gather);
    address("cuLaunchKernel", launch_), address("cuStreamIsCapturing", is_capturing_);
    address("cuCtxPushCurrent_v2", push_), address("cuCtxPopCurrent_v2", pop_);
  }

  const py::object twin;
  void *scan, *gather;

  void* current_stream() const { return PyLong_AsVoidPtr(call(twin, NAME("stream_handle")).ptr()); }

  // Each replay of the graph would write to our memory, whoever owns it by then.
  bool is_capturing(void* stream) const {
    int status = 0;
    return stream && (is_capturing_(stream, &status) || status);  // the default stream cannot be
  }

  // Returns the driver's error. The thread's own context may be another device's, or none.
  int launch(void* function, unsigned blocks, void* stream, void** arguments) const {
    if (int error = push_(context_)) return error;
    int error = launch_(function, blocks, 1, 1, threads_, 1, 1, 0, stream, arguments, nullptr);
    void* popped;
    pop_(&popped);
    return error;
  }

 private:
  unsigned threads_;
  void* context_;
  int (*launch_)(void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*,
                 void**, void**);
  int (*is_capturing_)(void*, int*);
  int (*push_)(void*);
  int (*pop_)(void**);
};

// How tensors of one dtype and geometry are scanned on one device.
struct CudaRoute {
  std::shared_ptr<CudaKernel> kernel;
  py::object plan;
  CudaScan scan = {};
  int64_t reach;

  CudaRoute(std::shared_ptr<CudaKernel> kernel, py::object plan, int element)
      : kernel(std::move(kernel)), plan(plan), reach(number(plan.attr("reach"))) {
    py::tuple geometry = plan.attr("geometry");
    size_t next = 0;
    auto read = [&](auto&... fields) { ((fields = number(py::object(geometry[next++]))), ...); };
    read(scan.slots, scan.rows, scan.step, scan.sizes[0], scan.sizes[1], scan.sizes[2], scan.run,
         scan.offset);
    for (auto& step : scan.steps) read(step);
    for (auto& step : scan.index_steps) read(step);
    scan.element = element;
    scan.programs = number(plan.attr("programs"));
  }
};

class CudaLanes {
 public:
  int count = 0;  // since the last `finish`

  // False if the tensor has to go another way.
  bool add(int key, const at::Tensor& tensor, const CudaRoute& route) {
    const c10::Storage& storage = tensor.storage();
    int64_t size = tensor.itemsize(), start = tensor.storage_offset() * size;
    const char* data = static_cast<const char*>(storage.data());
    // A stray read would end the whole training.
    bool fits = data && start + route.reach * size <= int64_t(storage.nbytes());
    if (error_ || !fits || reinterpret_cast<uintptr_t>(data) % size) return false;
    void* stream = route.kernel->current_stream();
    if (route.kernel->is_capturing(stream)) return false;
    Lane* lane = lane_of(route.kernel, stream);
    if (!lane) return false;
    if (lane != batch_lane_ || waiting_.size() == CudaBatch::MOST) launch();
    if (lane->records + route.scan.programs > lane->capacity && !gather(*lane)) return false;
    CudaScan& scan = batch_.scans[waiting_.size()] = route.scan;
    scan.data = data + start;
    scan.first_record = lane->records;
    scan.result = lane->keys.size();
    lane->records += scan.programs;
    lane->keys.append(to_python(key));
    lane->plans.append(route.plan);
    waiting_.push_back(tensor);
    batch_lane_ = lane;
    count++;
    return true;
  }

  // One launch for all that has been added.
  void launch() noexcept {
    if (waiting_.empty()) return;
    unsigned blocks = 0;
    for (size_t i = 0; i < waiting_.size(); i++) blocks += batch_.scans[i].programs;
    batch_.scratch = static_cast<long long*>(batch_lane_->scratch.data_ptr());
    void* arguments[] = {&batch_};
    const CudaKernel& kernel = *batch_lane_->kernel;
    if (!error_) error_ = kernel.launch(kernel.scan, blocks, batch_lane_->stream, arguments);
    waiting_.clear();
  }

  // The driver's first error, and the tables of results that were launched before it. Each comes
  // with its stream, and with the key and the plan of each row.
  py::tuple finish() {
    for (auto& entry : lanes_) gather(entry.second);
    lanes_.clear();
    batch_lane_ = nullptr;
    count = 0;
    return py::make_tuple(error_, std::exchange(tables_, py::list()));
  }

 private:
  // The launches on one stream, whose order lets them share one scratch memory.
  struct Lane {
    std::shared_ptr<CudaKernel> kernel;
    void* stream;
    py::object stream_object;
    at::Tensor scratch;
    int64_t capacity, records = 0;
    py::list keys = py::list(), plans = py::list();
  };

  // Null if the device has no memory to spare.
  Lane* lane_of(const std::shared_ptr<CudaKernel>& kernel, void* stream) {
    auto found = lanes_.find({kernel.get(), stream});
    if (found != lanes_.end()) return &found->second;
    py::object object = call(kernel->twin, NAME("stream"));
    py::object scratch = call(kernel->twin, NAME("records"), object);
    if (scratch.is_none()) return nullptr;
    const at::Tensor& memory = THPVariable_Unpack(scratch.ptr());
    Lane lane{kernel, stream, object, memory, memory.size(0)};
    return &lanes_.emplace(std::pair(kernel.get(), stream), std::move(lane)).first->second;
  }

  // Frees the scratch memory, and returns whether it could.
  bool gather(Lane& lane) {
    launch();
    const CudaKernel& kernel = *lane.kernel;
    if (error_ || lane.keys.empty() || kernel.is_capturing(lane.stream)) return false;
    py::object table =
        call(kernel.twin, NAME("records"), lane.stream_object, int(lane.keys.size()));
    if (table.is_none()) return false;
    void *scratch = lane.scratch.data_ptr(), *out = THPVariable_Unpack(table.ptr()).data_ptr();
    void* arguments[] = {&scratch, &out};
    if ((error_ = kernel.launch(kernel.gather, lane.keys.size(), lane.stream, arguments)))
      return false;
    tables_.append(py::make_tuple(table, lane.stream_object, std::exchange(lane.keys, py::list()),
                                  std::exchange(lane.plans, py::list())));
    lane.records = 0;
    return true;
  }

  std::map<std::pair<CudaKernel*, void*>, Lane> lanes_;
  CudaBatch batch_ = {};
  Lane* batch_lane_ = nullptr;
  c10::SmallVector<at::Tensor, CudaBatch::MOST> waiting_;
  py::list tables_;
  int error_ = 0;
};

inline void bind_cuda_lanes(py::module_& module) {
  py::class_<CudaKernel, std::shared_ptr<CudaKernel>>(module, "CudaKernel", py::module_local())
      .def(py::init<py::handle>());
  py::class_<CudaRoute, std::shared_ptr<CudaRoute>>(module, "CudaRoute", py::module_local())
      .def(py::init<std::shared_ptr<CudaKernel>, py::object, int>());
  py::class_<CudaLanes>(module, "CudaLanes", py::module_local())
      .def(py::init<>())
      .def_readonly("count", &CudaLanes::count)
      .def("add", &CudaLanes::add)
      .def("launch", &CudaLanes::launch)
      .def("finish", &CudaLanes::finish);
}

}  // namespace trainprobe
