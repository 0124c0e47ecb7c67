/* Vector types of LANES float32 values, in the extension that GCC and Clang share. */

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef uint64_t Longs __attribute__((vector_size(4 * LANES)));
typedef double Doubles __attribute__((vector_size(4 * LANES)));
typedef uint16_t Shorts __attribute__((vector_size(2 * LANES)));

#define LOAD(Type, address) \
    ({ Type loaded_; memcpy(&loaded_, (address), sizeof loaded_); loaded_; })
#define STORE(address, value) \
    ({ __auto_type stored_ = (value); memcpy((address), &stored_, sizeof stored_); })

INLINE Ints lane_numbers(void) {
    static const int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return LOAD(Ints, numbers);
}

INLINE Floats splat(float x) { return x - (Floats){0}; }

/* Comparisons, which are false for NaN, and what is done with their results. */
#if LANES == 16
/* Spelled out because GCC would move each result from a mask register to a vector and back. */
typedef __mmask16 Mask;
INLINE Mask equal(Floats a, Floats b) { return _mm512_cmp_ps_mask(a, b, _CMP_EQ_OQ); }
INLINE Mask at_most(Floats a, Floats b) { return _mm512_cmp_ps_mask(a, b, _CMP_LE_OQ); }
INLINE Mask both(Mask a, Mask b) { return _kand_mask16(a, b); }
INLINE Mask either(Mask a, Mask b) { return _kor_mask16(a, b); }
INLINE Mask except(Mask a, Mask b) { return _kandn_mask16(b, a); }
INLINE Floats choose(Mask m, Floats yes, Floats no) { return _mm512_mask_blend_ps(m, no, yes); }
INLINE Ints tally(Ints n, Mask m) {
    return (Ints)_mm512_mask_add_epi32((__m512i)n, m, (__m512i)n, _mm512_set1_epi32(1));
}
#else
typedef Ints Mask;
INLINE Mask equal(Floats a, Floats b) { return a == b; }
INLINE Mask at_most(Floats a, Floats b) { return a <= b; }
INLINE Mask both(Mask a, Mask b) { return a & b; }
INLINE Mask either(Mask a, Mask b) { return a | b; }
INLINE Mask except(Mask a, Mask b) { return a & ~b; }
INLINE Floats choose(Mask m, Floats yes, Floats no) {
    return (Floats)((m & (Ints)yes) | (~m & (Ints)no));
}
INLINE Ints tally(Ints n, Mask m) { return n - m; }
#endif

INLINE float half_to_float(uint16_t half) {
    uint32_t sign = (uint32_t)(half & 0x8000) << 16, rest = (uint32_t)(half & 0x7FFF) << 13;
    /* The product moves the exponent from one bias to the other, subnormals included. */
    float scaled = LOAD(float, &rest) * 0x1p112f;
    uint32_t bits = sign | (rest >= 0x0F800000 ? rest | 0x7F800000 : LOAD(uint32_t, &scaled));
    return LOAD(float, &bits);
}

/* Each variant defines these, and STRIPS: how many vectors of a row its registers can serve. */

/* Lane i of the result is lane i ^ (shuffle % LANES) of x. */
INLINE Floats exchange(Floats x, uint32_t shuffle);
/* With a NaN, the result is unspecified. */
INLINE Floats lower(Floats a, Floats b);
INLINE Floats higher(Floats a, Floats b);
/* Full products of the even 32-bit lanes. */
INLINE Longs multiply_even(Longs a, Words b);
INLINE Floats from_halves(Shorts halves);
INLINE Floats from_bfloats(Shorts bfloats);
/* Joins LANES / 4 groups of 16 bytes that lie `stride` bytes apart. */
INLINE Floats load_quads(const char *data, int64_t stride);
/* Interleave the first, or the last, two lanes of each group of four. */
INLINE Floats zip_low(Floats a, Floats b);
INLINE Floats zip_high(Floats a, Floats b);
