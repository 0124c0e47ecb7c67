/* What the parts of the fingerprint kernel share. docs/fingerprint.md defines the result.
 *
 *   _kernel.c         the Python binding and the byte layout
 *   _kernel_walk.c    cuts a strided tensor into runs of consecutive indices; threads
 *   _kernel_copy.h    gathers and widens a run            } compiled once per vector width, by
 *   _kernel_narrow.h  scans values that float32 holds     } _kernel_avx512.c, _kernel_avx2.c
 *   _kernel_wide.h    scans float64 and wide integers     } and _kernel_portable.c
 */
#ifndef TRAINPROBE_KERNEL_H
#define TRAINPROBE_KERNEL_H

#include <float.h>
#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "the kernel needs a little-endian machine"
#endif

#define INLINE static inline __attribute__((always_inline))
#define ALIGNED __attribute__((aligned(64)))

enum {
    BUCKETS = 64,    /* also the length of a row: the elements that share one set of keys */
    BLOCK_ROWS = 32, /* float32 sums move to float64 this often, which sets the sketch's floor */
    BLOCK = BLOCK_ROWS * BUCKETS,
    MAX_LANES = 16, /* float32 lanes of the widest vector */
    MAX_DIMS = 66,  /* 64 in NumPy and PyTorch, one for complex pairs, one spare */
};

#define FILL_BELOW (-0x1p29)
#define HALF_FILL_LOW (-66048.0)
#define HALF_FILL_HIGH (-65024.0)
#define NAN_WORD 0x7FC00000u
#define DOUBLE_TAG 0x7FF8000000000000u
#define INTEGER_TAG 0x5851F42D00000000u
#define GOLDEN 0x9E3779B97F4A7C15u

/* The order is that of KINDS in scan.py. */
typedef enum {
    FLOAT32, BFLOAT16, FLOAT16, BOOL, INT8, UINT8, INT16, UINT16, TABLE,
    FLOAT64, INT32, UINT32, INT64, UINT64, KIND_COUNT
} Kind;

INLINE int is_wide(Kind kind) { return kind >= FLOAT64; }
INLINE int is_integer(Kind kind) { return kind >= BOOL && kind != TABLE && kind != FLOAT64; }

INLINE int64_t item_size(Kind kind) {
    static const uint8_t sizes[KIND_COUNT] = {4, 2, 2, 1, 1, 1, 2, 2, 1, 8, 4, 4, 8, 8};
    return sizes[kind];
}

/* Narrow kinds are scanned as float32, wide ones as 64-bit values. */
INLINE int64_t scanned_size(Kind kind) { return is_wide(kind) ? 8 : 4; }
INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

/* SplitMix64's output function. scramble(0) is 0, which leaves the first row in order. */
INLINE uint64_t scramble(uint64_t n) {
    uint64_t z = n * GOLDEN;
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9u;
    z = (z ^ (z >> 27)) * 0x94D049BB133111EBu;
    return z ^ (z >> 31);
}

typedef struct {
    uint64_t signs;
    uint32_t weight, shuffle;
} RowKey;

INLINE RowKey row_key(uint64_t row) {
    uint64_t signs = scramble(row), more = (signs ^ (signs >> 32)) * GOLDEN;
    return (RowKey){signs, (uint32_t)(more >> 32) | 1, (uint32_t)(more >> 26) & (BUCKETS - 1)};
}

/* Sums of x / 2^exponent and of its square, lane by lane. Only float64 needs the exponent. */
typedef struct {
    double sum[MAX_LANES], squares[MAX_LANES];
    int exponent;
} Moments;

typedef struct {
    /* Per bucket b, at [b % 2][b / 2]: widening multiplies treat even and odd lanes apart. */
    uint64_t words[2][BUCKETS / 2], fill_words[2][BUCKETS / 2];
    double sketch[BUCKETS]; /* shares the body's exponent */
    Moments body, fills;
    double low, high;
    int64_t integer_low, integer_high; /* wide integers; uint64 with its top bit flipped */
    uint64_t nan, posinf, neginf, zeros, masked;
    /* What the last narrow block needed, as a guess for the next. */
    int careful;
    float scale, fill; /* `fill` is the one value of all its mask fills, or 0 */
} Totals;

/* A rectangle of elements in memory. Strides are in bytes. */
typedef struct {
    const char *data;
    int64_t rows, columns, row_stride, column_stride;
    Kind kind;
    const float *table;
} Patch;

typedef struct {
    const char *name;
    /* Widens a patch into rows that are `pitch` elements apart. */
    void (*copy)(const Patch *patch, void *out, int64_t pitch);
    /* Both add `count` elements, the first of which has logical index `index`. The first reads
     * FLOAT32, BFLOAT16 and FLOAT16; the second reads any wide kind, widened to 64 bits. */
    void (*scan_narrow)(Totals *, const void *, uint64_t index, int64_t count, Kind);
    void (*scan_wide)(Totals *, const void *, uint64_t index, int64_t count, Kind);
    /* Like the first, for up to BLOCK_ROWS whole rows with any row numbers. Meanwhile it fetches
     * as many bytes from `ahead` into the cache. */
    void (*scan_rows)(Totals *, const void *, const uint64_t *numbers, int rows, Kind,
                      const void *ahead);
} Variant;

extern const Variant portable_variant, avx2_variant, avx512_variant;

typedef struct {
    int64_t size, stride; /* the stride is in bytes */
    uint64_t index_stride;
} Dim;

typedef struct {
    const Variant *variant;
    const char *data;
    Kind kind;
    const float *table; /* for TABLE: the value of each byte */
    int64_t count;
    uint64_t offset;
    int rank;
    Dim dims[MAX_DIMS]; /* innermost first */
} Tensor;

/* Float64 values are scaled by 2^-600, 1 or 2^600, so that sums of squares stay in range. */
enum { EXPONENT_STEP = 600 };

/* Moves the moments, and the sketch if there is one, to an exponent that is no lower. */
void raise_exponent(Moments *moments, double *sketch, int exponent);

/* Returns 0, or -1 when out of memory. Merges the tensor's dimensions in place. */
int walk(Tensor *tensor, int threads, Totals *totals);

#endif
