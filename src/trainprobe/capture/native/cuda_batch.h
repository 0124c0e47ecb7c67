// The argument of the kernel `scan` in fingerprint.cu.
#pragma once

// A `Plan` of device/fused_layout.py, and where its tensor and its records lie.
struct CudaScan {
  const void* data;
  int element, programs, first_record, result;
  int slots, rows, step, sizes[3];
  long long run, offset, steps[4], index_steps[4];
};

struct CudaBatch {
  enum { MOST = 16 };  // a kernel's arguments may take 4 kB
  long long* scratch;
  CudaScan scans[MOST];
};
