// Enough of CUDA's driver to run the fingerprint kernel's own source on the CPU.
#include <cmath>
#include <cstring>
#include <initializer_list>

namespace {
struct {
  unsigned x;
} threadIdx, blockIdx;
// A kernel has one barrier. Each thread runs up to it, and later runs again to the end.
bool stops_at_barrier;

template <class To, class From>
To bits(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}
}  // namespace

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static
#define __syncthreads() \
  if (stops_at_barrier) return
float __uint_as_float(unsigned x) { return bits<float>(x); }
unsigned __float_as_uint(float x) { return bits<unsigned>(x); }
long long __double_as_longlong(double x) { return bits<long long>(x); }
double __longlong_as_double(long long x) { return bits<double>(x); }

#include "fingerprint.cu"

extern "C" {
// For the tests to read and set.
int scan_launches, gather_launches, contexts, is_capturing, launch_error;
void* last_stream;

int cuInit(unsigned) { return 0; }
int cuDeviceGet(int* device, int index) { return *device = index, 0; }
int cuDevicePrimaryCtxRetain(void** context, int) { return *context = &contexts, 0; }
int cuCtxPushCurrent_v2(void* context) { return contexts++, context != &contexts; }
int cuCtxPopCurrent_v2(void** context) { return *context = &contexts, contexts--, 0; }
int cuModuleLoadData(void** module, const void*) { return *module = &contexts, !contexts; }
int cuStreamIsCapturing(void*, int* status) { return *status = is_capturing, 0; }

int cuModuleGetFunction(void** function, void*, const char* name) {
  *function = std::strcmp(name, "scan") ? (void*)gather : (void*)scan;
  return 0;
}

int cuLaunchKernel(void* function, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned,
                   unsigned, unsigned, void* stream, void** arguments, void**) {
  if (launch_error || !contexts || !blocks) return launch_error ? launch_error : 1;
  bool is_scan = function == (void*)scan;
  ++(is_scan ? scan_launches : gather_launches);
  last_stream = stream;
  for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++)
    for (bool stops : {true, false})
      for (stops_at_barrier = stops, threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++)
        is_scan ? scan(*(CudaBatch*)arguments[0])
                : gather(*(int64**)arguments[0], *(int64**)arguments[1]);
  return 0;
}
}
