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

INLINE Floats choose(Ints mask, Floats yes, Floats no) {
    return (Floats)((mask & (Ints)yes) | (~mask & (Ints)no));
}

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
/* Joins LANES / 4 groups of 16 bytes that lie `stride` bytes apart. */
INLINE Floats load_quads(const char *data, int64_t stride);
/* Interleave the first, or the last, two lanes of each group of four. */
INLINE Floats zip_low(Floats a, Floats b);
INLINE Floats zip_high(Floats a, Floats b);
