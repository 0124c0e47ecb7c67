/* 128-bit vectors: NEON on Arm, and whatever the compiler makes of them elsewhere. */
#include "_kernel.h"

#define LANES 4
#define STRIPS 2
#include "_kernel_vector.h"

#ifdef __aarch64__
#include <arm_neon.h>
#define NAME "neon"

INLINE Floats exchange(Floats x, uint32_t shuffle) {
    static const uint8_t bytes[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    uint8x16_t order = veorq_u8(vld1q_u8(bytes), vdupq_n_u8(shuffle % LANES * 4));
    return (Floats)vqtbl1q_u8((uint8x16_t)x, order);
}
INLINE Floats lower(Floats a, Floats b) { return vminq_f32(a, b); }
INLINE Floats higher(Floats a, Floats b) { return vmaxq_f32(a, b); }
INLINE Longs multiply_even(Longs a, Words b) {
    return (Longs)vmull_u32(vmovn_u64((uint64x2_t)a), vmovn_u64((uint64x2_t)b));
}
INLINE Floats from_halves(Shorts halves) { return vcvt_f32_f16((float16x4_t)halves); }

#else
#define NAME "portable"

INLINE Floats exchange(Floats x, uint32_t shuffle) {
    x = choose((Ints){0} - (int32_t)(shuffle & 1), (Floats){x[1], x[0], x[3], x[2]}, x);
    return choose((Ints){0} - (int32_t)(shuffle >> 1 & 1), (Floats){x[2], x[3], x[0], x[1]}, x);
}
INLINE Floats lower(Floats a, Floats b) { return choose(a < b, a, b); }
INLINE Floats higher(Floats a, Floats b) { return choose(a > b, a, b); }
INLINE Longs multiply_even(Longs a, Words b) { return (a & UINT32_MAX) * ((Longs)b & UINT32_MAX); }
INLINE Floats from_halves(Shorts h) {
    return (Floats){
        half_to_float(h[0]), half_to_float(h[1]), half_to_float(h[2]), half_to_float(h[3])};
}
#endif

INLINE Floats from_bfloats(Shorts bfloats) {
    return (Floats)(__builtin_convertvector(bfloats, Words) << 16);
}
INLINE Floats load_quads(const char *data, int64_t stride) {
    (void)stride;
    return LOAD(Floats, data);
}
INLINE Floats zip_low(Floats a, Floats b) { return (Floats){a[0], b[0], a[1], b[1]}; }
INLINE Floats zip_high(Floats a, Floats b) { return (Floats){a[2], b[2], a[3], b[3]}; }

#include "_kernel_copy.h"
#include "_kernel_narrow.h"
#include "_kernel_wide.h"

const Variant portable_variant = {NAME, copy, scan_narrow, scan_wide, scan_rows};
