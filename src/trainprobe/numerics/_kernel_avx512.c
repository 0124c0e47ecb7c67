#include "_kernel.h"

#ifdef __x86_64__
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push( \
    __attribute__((target("avx512f,avx512dq,avx512bw,avx512vl,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx512dq,avx512bw,avx512vl,fma,f16c,prefer-vector-width=512")
#endif

#define LANES 16
#define STRIPS 4
#include "_kernel_vector.h"

INLINE Floats exchange(Floats x, uint32_t shuffle) {
    return _mm512_permutexvar_ps((__m512i)(lane_numbers() ^ (int32_t)shuffle), x);
}
INLINE Floats lower(Floats a, Floats b) { return _mm512_min_ps(a, b); }
INLINE Floats higher(Floats a, Floats b) { return _mm512_max_ps(a, b); }
INLINE Longs multiply_even(Longs a, Words b) {
    return (Longs)_mm512_mul_epu32((__m512i)a, (__m512i)b);
}
INLINE Floats from_halves(Shorts halves) { return _mm512_cvtph_ps((__m256i)halves); }
INLINE Floats from_bfloats(Shorts bfloats) {
    return (Floats)((Words)_mm512_cvtepu16_epi32((__m256i)bfloats) << 16);
}
INLINE Floats load_quads(const char *data, int64_t stride) {
    __m512 x = _mm512_castps128_ps512(LOAD(__m128, data));
    x = _mm512_mask_broadcast_f32x4(x, 0x00F0, LOAD(__m128, data + stride));
    x = _mm512_mask_broadcast_f32x4(x, 0x0F00, LOAD(__m128, data + 2 * stride));
    return _mm512_mask_broadcast_f32x4(x, 0xF000, LOAD(__m128, data + 3 * stride));
}
INLINE Floats zip_low(Floats a, Floats b) { return _mm512_unpacklo_ps(a, b); }
INLINE Floats zip_high(Floats a, Floats b) { return _mm512_unpackhi_ps(a, b); }

#include "_kernel_copy.h"
#include "_kernel_narrow.h"
#include "_kernel_wide.h"

#ifdef __clang__
#pragma clang attribute pop
#endif

const Variant avx512_variant = {"avx512", copy, scan_narrow, scan_wide, scan_rows};
#endif
