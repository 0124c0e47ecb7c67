#include "_kernel.h"

#ifdef __x86_64__
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

#define LANES 8
#define STRIPS 2
#include "_kernel_vector.h"

INLINE Floats exchange(Floats x, uint32_t shuffle) {
    return _mm256_permutevar8x32_ps(x, (__m256i)(lane_numbers() ^ (int32_t)shuffle));
}
INLINE Floats lower(Floats a, Floats b) { return _mm256_min_ps(a, b); }
INLINE Floats higher(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Longs multiply_even(Longs a, Words b) {
    return (Longs)_mm256_mul_epu32((__m256i)a, (__m256i)b);
}
INLINE Floats from_halves(Shorts halves) { return _mm256_cvtph_ps((__m128i)halves); }
INLINE Floats from_bfloats(Shorts bfloats) {
    return (Floats)((Words)_mm256_cvtepu16_epi32((__m128i)bfloats) << 16);
}
INLINE Floats load_quads(const char *data, int64_t stride) {
    __m256 x = _mm256_castps128_ps256(LOAD(__m128, data));
    return _mm256_insertf128_ps(x, LOAD(__m128, data + stride), 1);
}
INLINE Floats zip_low(Floats a, Floats b) { return _mm256_unpacklo_ps(a, b); }
INLINE Floats zip_high(Floats a, Floats b) { return _mm256_unpackhi_ps(a, b); }

#include "_kernel_copy.h"
#include "_kernel_narrow.h"
#include "_kernel_wide.h"

#ifdef __clang__
#pragma clang attribute pop
#endif

const Variant avx2_variant = {"avx2", copy, scan_narrow, scan_wide};
#endif
