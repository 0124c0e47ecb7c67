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

/* AVX2 is short of vector operations and not of loads, so these two steps read tables. */
#define OWN_ROW_STEPS
#define EIGHT(F, n) {F(n, 0), F(n, 1), F(n, 2), F(n, 3), F(n, 4), F(n, 5), F(n, 6), F(n, 7)}
#define ROWS_4(F, n) EIGHT(F, n), EIGHT(F, n + 1), EIGHT(F, n + 2), EIGHT(F, n + 3)
#define ROWS_16(F, n) ROWS_4(F, n), ROWS_4(F, n + 4), ROWS_4(F, n + 8), ROWS_4(F, n + 12)
#define ROWS_64(F, n) ROWS_16(F, n), ROWS_16(F, n + 16), ROWS_16(F, n + 32), ROWS_16(F, n + 48)
#define SIGN(n, lane) ((n) >> (lane) & 1 ? -1.0f : 1.0f)
/* The two bytes of the 16-bit value for a lane. As a bfloat16 it gets two zeros below it. */
#define HALF(n, lane) (((((n) ^ (lane)) & 7) * 0x0202u) + 0x0100)
#define BFLOAT(n, lane) (HALF(n, lane) << 16 | 0x8080)

INLINE Floats load_exchanged(Kind kind, const char *data, uint32_t shuffle) {
    static const Shorts halves[8] = {ROWS_4(HALF, 0), ROWS_4(HALF, 4)};
    static const Words bfloats[8] = {ROWS_4(BFLOAT, 0), ROWS_4(BFLOAT, 4)};
    if (kind == FLOAT32) return exchange(LOAD(Floats, data), shuffle);
    __m128i stored = LOAD(__m128i, data);
    if (kind == FLOAT16)
        return _mm256_cvtph_ps(_mm_shuffle_epi8(stored, (__m128i)halves[shuffle]));
    __m256i twice = _mm256_broadcastsi128_si256(stored);
    return (Floats)_mm256_shuffle_epi8(twice, (__m256i)bfloats[shuffle]);
}

INLINE Floats add_signed(Floats sum, Floats x, const uint8_t *signs, int first) {
    static const Floats factors[256] = {
        ROWS_64(SIGN, 0), ROWS_64(SIGN, 64), ROWS_64(SIGN, 128), ROWS_64(SIGN, 192)};
    return _mm256_fmadd_ps(x, factors[signs[first / 8]], sum);
}

#include "_kernel_copy.h"
#include "_kernel_narrow.h"
#include "_kernel_wide.h"

#ifdef __clang__
#pragma clang attribute pop
#endif

const Variant avx2_variant = {"avx2", copy, scan_narrow, scan_wide, scan_rows};
#endif
