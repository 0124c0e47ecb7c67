// The fingerprint in CUDA, for several tensors in one launch. It needs no header, so that NVRTC
// alone compiles it. device/fused_layout.py says how a tensor is walked and what a record holds,
// and device/cuda_scans.py defines the constants that are missing here.
//
// Blocks share nothing, and every sum has a fixed order.
#include "cuda_batch.h"

typedef unsigned long long uint64;
typedef long long int64;

#define DEVICE static __device__ __forceinline__

DEVICE uint64 scramble(uint64 n) {
  uint64 z = n * GOLDEN;
  z = (z ^ (z >> 30)) * MIX_FIRST;
  z = (z ^ (z >> 27)) * MIX_SECOND;
  return z ^ (z >> 31);
}

DEVICE uint64 fold(uint64 z) { return z ^ (z >> 32); }
DEVICE float infinity() { return __uint_as_float(0x7F800000u); }
DEVICE int64 higher(int64 a, int64 b) { return a > b ? a : b; }

// An integer with the same order.
DEVICE int64 rank(double x) {
  int64 bits = __double_as_longlong(x);
  return bits ^ ((bits >> 63) & INT64_HIGHEST);
}

struct Half {
  unsigned short bits;
};
struct BFloat16 {
  unsigned short bits;
};
struct Bool {
  unsigned char bits;
};

DEVICE float widen(BFloat16 x) { return __uint_as_float(unsigned(x.bits) << 16); }
DEVICE float widen(Bool x) { return x.bits != 0; }
DEVICE float widen(float x) { return x; }
DEVICE float widen(signed char x) { return x; }
DEVICE float widen(unsigned char x) { return x; }
DEVICE int64 widen(int x) { return x; }
DEVICE int64 widen(int64 x) { return x; }

DEVICE float widen(Half x) {
  unsigned size = unsigned(x.bits & 0x7FFF) << 13, sign = unsigned(x.bits & 0x8000) << 16;
  // Float32's exponent has a bias that is 112 higher.
  float scaled = __uint_as_float(size) * __uint_as_float((127 + 112) << 23);
  return __uint_as_float(sign |
                         (size >= 0x7C00u << 13 ? size | 0x7F800000u : __float_as_uint(scaled)));
}

// What one thread has seen, beside its eight buckets of the sketch.
struct Totals {
  double sum = 0, body_squares = 0, fill_squares = 0;
  uint64 hash = 0, mask_hash = 0;
  int count = 0, nonzero = 0, nan = 0, posinf = 0, neginf = 0, masked = 0;
  float low = infinity(), high = -infinity();
  int64 integer_low = INT64_HIGHEST, integer_high = ~INT64_HIGHEST;
};

// Both return what the element adds to the sketch, and give the word that it adds to the hash.
DEVICE double add(Totals& t, float x, uint64& word, bool& is_fill) {
  word = x == 0 ? 0 : __float_as_uint(x);
  t.nonzero += x != 0;
  if (!(fabsf(x) < -HALF_FILL_HIGH)) {  // rare
    is_fill = x <= FILL_BELOW || (x >= HALF_FILL_LOW && x <= HALF_FILL_HIGH);
    t.masked += is_fill;
    if (!(fabsf(x) < infinity())) {
      if (x != x) word = NAN_WORD;
      t.nan += x != x;
      t.posinf += x > 0;
      t.neginf += x < 0;
      return 0;
    }
  }
  t.low = fminf(t.low, x);
  t.high = fmaxf(t.high, x);
  double wide = x;
  t.sum += wide;
  if (!is_fill) return wide;
  t.fill_squares += wide * wide;
  return 0;
}

DEVICE double add(Totals& t, int64 x, uint64& word, bool&) {
  uint64 size = x < 0 ? 0 - uint64(x) : uint64(x);
  // Float32 holds it if no more than 24 bits lie between its highest and lowest set bits.
  bool is_exact = (size >> 24) < (size & (0 - size)) || size == 0;
  word = is_exact ? __float_as_uint(float(x)) : fold(uint64(x) ^ INTEGER_TAG);
  t.nonzero += x != 0;
  t.integer_low = ~higher(~t.integer_low, ~x);
  t.integer_high = higher(t.integer_high, x);
  t.sum += double(x);
  return double(x);
}

// What the number of a row of 64 indices decides, for one of the eight threads that share it.
struct Row {
  uint64 signs, weight;
  unsigned shuffle;
};

DEVICE Row row_of(int64 number) {
  const unsigned own = threadIdx.x & 7;
  uint64 signs = scramble(number), more = fold(signs) * GOLDEN;
  return {signs >> own, more >> 32 | 1, unsigned(more >> 26 & 63) ^ own};
}

// Adds a thread's eight elements of a whole row as `add` would, in fewer instructions. Declines if
// one may be a NaN, an infinity or a fill.
template <class Element>
DEVICE bool add_ordinary(Totals& t, const Element (&elements)[8], const uint64 (&keys)[8],
                         const Row& row, double (&sketch)[8]) {
  float values[8];
  bool is_ordinary = sizeof(widen(elements[0])) == sizeof(float);
#pragma unroll
  for (int i = 0; i < 8; i++) {
    values[i] = widen(elements[i]) + 0.0f;  // which makes -0 into 0
    is_ordinary &= fabsf(values[i]) < -HALF_FILL_HIGH;
  }
  if (!is_ordinary) return false;
  uint64 words = 0;
#pragma unroll
  for (int i = 0; i < 8; i++) {
    float x = values[i];
    double wide = x;
    t.nonzero += x != 0;
    t.low = fminf(t.low, x), t.high = fmaxf(t.high, x);
    t.sum += wide, t.body_squares += wide * wide;
    words += __float_as_uint(x) * keys[i];
    sketch[i] += __longlong_as_double(__double_as_longlong(wide) ^ row.signs >> 8 * i << 63);
  }
  t.count += 8;
  t.hash += words * row.weight;
  return true;
}

// Walks the whole rows of a dense tensor, and loads the next while it adds one up. Returns the slot
// at which the general walk goes on.
template <class Element>
DEVICE int walk_dense(const CudaScan& s, int slot, int stride, const uint64 (&keys)[8], Totals& t,
                      double (&sketch)[8]) {
  const int whole = s.run / 64;
  Row next = {};
  Element loaded[8] = {};
  auto load = [&](int at) {
    if (at >= whole) return;
    next = row_of((s.offset >> 6) + at);
    const Element* first = static_cast<const Element*>(s.data) + int64(at) * 64;
#pragma unroll
    for (int i = 0; i < 8; i++) loaded[i] = first[next.shuffle ^ 8 * i];
  };
  for (load(slot); slot < whole; slot += stride) {
    const Row row = next;
    Element elements[8];
#pragma unroll
    for (int i = 0; i < 8; i++) elements[i] = loaded[i];
    load(slot + stride);
    if (!add_ordinary(t, elements, keys, row, sketch)) break;
  }
  return slot;
}

// Eight threads share a slot. Each reads whichever elements fall in its own eight buckets.
template <class Element>
DEVICE void walk(const CudaScan& s, int program, Totals& t, double (&sketch)[8]) {
  const int own = threadIdx.x & 7;
  uint64 keys[8];
#pragma unroll
  for (int i = 0; i < 8; i++) keys[i] = scramble(~uint64(own + 8 * i)) | 1;
  const int stride = s.programs * (THREADS / 8);
  int slot = program * (THREADS / 8) + threadIdx.x / 8;
  if (s.rows == s.slots && s.step == 1 && s.offset % 64 == 0)
    slot = walk_dense<Element>(s, slot, stride, keys, t, sketch);
  for (; slot < s.slots; slot += stride) {
    int64 row = slot, start = s.offset, base = 0;
    if (s.rows < s.slots) {  // there are several runs
      unsigned rest = slot, at[4];
      at[0] = rest % s.sizes[0], rest /= s.sizes[0];
      row = rest % s.rows, rest /= s.rows;
      at[1] = rest % s.sizes[1], rest /= s.sizes[1];
      at[2] = rest % s.sizes[2], at[3] = rest / s.sizes[2];
#pragma unroll
      for (int d = 0; d < 4; d++) start += at[d] * s.index_steps[d], base += at[d] * s.steps[d];
    }
    int64 along = row * 64 - (start & 63);  // where in its run the row begins, perhaps before it
    int begin = along < 0 ? -along : 0, end = s.run - along < 64 ? s.run - along : 64;
    const Row own_row = row_of((start >> 6) + row);
    const int shuffle = own_row.shuffle;
    const Element* first = static_cast<const Element*>(s.data) + base + along * s.step;
    // All loads come first, so that they wait for memory together.
    Element elements[8] = {};
    if (end - begin == 64) {
#pragma unroll
      for (int i = 0; i < 8; i++) elements[i] = first[int64(shuffle ^ 8 * i) * s.step];
      if (add_ordinary(t, elements, keys, own_row, sketch)) continue;
    } else {
#pragma unroll
      for (int i = 0; i < 8; i++) {
        int lane = shuffle ^ 8 * i;
        if (begin <= lane && lane < end) elements[i] = first[int64(lane) * s.step];
      }
    }
    uint64 words = 0, fill_words = 0;
#pragma unroll
    for (int i = 0; i < 8; i++) {
      int lane = shuffle ^ 8 * i;
      if (lane < begin || end <= lane) continue;
      uint64 word;
      bool is_fill = false;
      double body = add(t, widen(elements[i]), word, is_fill);
      t.count++;
      t.body_squares += body * body;
      words += word * keys[i];
      if (is_fill) fill_words += keys[i];
      sketch[i] += own_row.signs >> 8 * i & 1 ? -body : body;
    }
    t.hash += words * own_row.weight;
    t.mask_hash += fill_words * own_row.weight;
  }
}

// Adds up one word of `count` records, which lie `pitch` words apart.
DEVICE int64 combine(int word, const int64* parts, int count, int pitch) {
  double sum = 0;
  uint64 total = 0;
  int64 highest = ~INT64_HIGHEST;
#pragma unroll 16
  for (int i = 0; i < count; i++) {
    int64 part = parts[int64(i) * pitch];
    sum += __longlong_as_double(part);
    total += part;
    highest = higher(highest, part);
  }
  return word < HASH ? __double_as_longlong(sum) : word < NOT_LOW ? int64(total) : highest;
}

// Each block writes a record to the scratch memory.
extern "C" __global__ void __launch_bounds__(THREADS) scan(const CudaBatch batch) {
  int program = blockIdx.x, which = 0;
  while (program >= batch.scans[which].programs) program -= batch.scans[which++].programs;
  const CudaScan& s = batch.scans[which];
  Totals t;
  double sketch[8] = {};
  switch (s.element) {
    case FLOAT32:
      walk<float>(s, program, t, sketch);
      break;
    case BFLOAT16:
      walk<BFloat16>(s, program, t, sketch);
      break;
    case FLOAT16:
      walk<Half>(s, program, t, sketch);
      break;
    case BOOL:
      walk<Bool>(s, program, t, sketch);
      break;
    case INT8:
      walk<signed char>(s, program, t, sketch);
      break;
    case UINT8:
      walk<unsigned char>(s, program, t, sketch);
      break;
    case INT32:
      walk<int>(s, program, t, sketch);
      break;
    case INT64:
      walk<int64>(s, program, t, sketch);
      break;
  }

  // A row for each of a thread's buckets, and for each later word. Rows start in different banks.
  __shared__ int64 rows[8 + HIGH + 1 - SUM][THREADS + 1];
  const int thread = threadIdx.x;
#pragma unroll
  for (int i = 0; i < 8; i++) rows[i][thread] = __double_as_longlong(sketch[i]);
#define PUT(word, value) rows[8 + word - SUM][thread] = (value)
  PUT(SUM, __double_as_longlong(t.sum));
  PUT(SQUARES, __double_as_longlong(t.body_squares + t.fill_squares));
  PUT(BODY_SQUARES, __double_as_longlong(t.body_squares));
  PUT(HASH, t.hash), PUT(MASK_HASH, t.mask_hash), PUT(COUNT, t.count), PUT(NONZERO, t.nonzero);
  PUT(NANS, t.nan), PUT(POSINF, t.posinf), PUT(NEGINF, t.neginf), PUT(MASKED, t.masked);
  bool is_wide = s.element == INT32 || s.element == INT64;
  PUT(NOT_LOW, ~(is_wide ? t.integer_low : rank(t.low)));
  PUT(HIGH, is_wide ? t.integer_high : rank(t.high));
  __syncthreads();

  int64* record = batch.scratch + int64(s.first_record + program) * WIDTH;
  if (thread < SUM)
    record[thread] = combine(thread, &rows[thread / 8][thread % 8], THREADS / 8, 8);
  else if (thread <= HIGH)
    record[thread] = combine(thread, rows[8 + thread - SUM], THREADS, 1);
  if (program == 0 && thread == 0) {
    batch.scratch[int64(s.result) * WIDTH + FIRST] = s.first_record;
    batch.scratch[int64(s.result) * WIDTH + PARTS] = s.programs;
  }
}

// Block n adds up the records of result n, a thread for each word.
extern "C" __global__ void __launch_bounds__(THREADS) gather(const int64* scratch, int64* out) {
  const int word = threadIdx.x;
  const int64* note = scratch + int64(blockIdx.x) * WIDTH;
  if (word >= WIDTH) return;
  out[int64(blockIdx.x) * WIDTH + word] =
      word > HIGH ? 0
                  : combine(word, scratch + note[FIRST] * WIDTH + word, int(note[PARTS]), WIDTH);
}
