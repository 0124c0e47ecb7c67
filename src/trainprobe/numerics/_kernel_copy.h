/* Gathers a patch into row-major order and widens it. Every function is inlined with a constant
 * `kind`, so each kind gets its own loops. */

/* Prefetching a transpose pays when it spans more than this; in cache it only costs. */
enum { FAR_BYTES = 1 << 23 };

INLINE void copy_one(Kind kind, const float *table, const char *in, char *out) {
    switch (kind) {
    case FLOAT32: STORE(out, LOAD(uint32_t, in)); break;
    case BFLOAT16: STORE(out, (uint32_t)LOAD(uint16_t, in) << 16); break;
    case FLOAT16: STORE(out, half_to_float(LOAD(uint16_t, in))); break;
    case BOOL: STORE(out, (float)(*in != 0)); break;
    case INT8: STORE(out, (float)(int8_t)*in); break;
    case UINT8: STORE(out, (float)(uint8_t)*in); break;
    case INT16: STORE(out, (float)LOAD(int16_t, in)); break;
    case UINT16: STORE(out, (float)LOAD(uint16_t, in)); break;
    case TABLE: STORE(out, LOAD(float, table + (uint8_t)*in)); break;
    case INT32: STORE(out, (int64_t)LOAD(int32_t, in)); break;
    case UINT32: STORE(out, (int64_t)LOAD(uint32_t, in)); break;
    default: STORE(out, LOAD(uint64_t, in));
    }
}

INLINE void copy_several(Kind kind, const float *table, const char *restrict in,
                         char *restrict out, int count) {
    if (kind == FLOAT32) {
        memcpy(out, in, 4 * count);
    } else if (kind <= FLOAT16) {
        Shorts halves = {0};
        memcpy(&halves, in, 2 * count);
        Floats values = kind == FLOAT16 ? from_halves(halves) : from_bfloats(halves);
        memcpy(out, &values, 4 * count);
    } else {
/* Left as a loop, it becomes one vector operation. */
#pragma GCC unroll 1
        for (int i = 0; i < count; i++)
            copy_one(kind, table, in + i * item_size(kind), out + i * scanned_size(kind));
    }
}

/* Contiguous rows, `step` elements at a time. The last step overlaps the one before it. */
INLINE void copy_rows(Kind kind, Patch p, char *out, int64_t pitch, int step) {
    int64_t from = item_size(kind), to = scanned_size(kind), last = p.columns - step;
    for (int64_t r = 0; r < p.rows; r++, p.data += p.row_stride, out += pitch * to) {
        for (int64_t c = 0; c < last; c += step)
            copy_several(kind, p.table, p.data + c * from, out + c * to, step);
        copy_several(kind, p.table, p.data + last * from, out + last * to, step);
    }
}

INLINE void copy_repeated(Kind kind, Patch p, char *out, int64_t pitch) {
    for (int64_t r = 0; r < p.rows; r++) {
        uint64_t value = 0;
        copy_one(kind, p.table, p.data + r * p.row_stride, (char *)&value);
        for (int64_t c = 0; c < p.columns; c++)
            memcpy(out + (r * pitch + c) * scanned_size(kind), &value, scanned_size(kind));
    }
}

/* Any strides. In a transpose, a few columns at a time keep their cache lines in use. */
INLINE void copy_strided(Kind kind, Patch p, char *out, int64_t pitch) {
    int64_t width = p.row_stride == item_size(kind) ? 8 : p.columns;
    for (int64_t first = 0; first < p.columns; first += width)
        for (int64_t r = 0, end = least(first + width, p.columns); r < p.rows; r++)
            for (int64_t c = first; c < end; c++)
                copy_one(kind, p.table, p.data + r * p.row_stride + c * p.column_stride,
                         out + (r * pitch + c) * scanned_size(kind));
}

/* Turns 16 bytes of each of LANES columns into rows. 16-bit values move in pairs. */
INLINE void transpose_tile(Kind kind, const char *in, int64_t stride, float *out, int64_t pitch) {
    Floats a = load_quads(in, 4 * stride), b = load_quads(in + stride, 4 * stride);
    Floats c = load_quads(in + 2 * stride, 4 * stride), d = load_quads(in + 3 * stride, 4 * stride);
    Floats ac = zip_low(a, c), bd = zip_low(b, d), ca = zip_high(a, c), db = zip_high(b, d);
    Floats rows[4] = {zip_low(ac, bd), zip_high(ac, bd), zip_low(ca, db), zip_high(ca, db)};
    for (int r = 0; r < 4; r++) {
        Words pairs = (Words)rows[r];
        if (kind == FLOAT32) {
            STORE(out + r * pitch, pairs);
        } else if (kind == BFLOAT16) {
            STORE(out + 2 * r * pitch, pairs << 16);
            STORE(out + (2 * r + 1) * pitch, pairs & 0xFFFF0000);
        } else {
            Shorts first = __builtin_convertvector(pairs, Shorts);
            Shorts second = __builtin_convertvector(pairs >> 16, Shorts);
            STORE(out + 2 * r * pitch, from_halves(first));
            STORE(out + (2 * r + 1) * pitch, from_halves(second));
        }
    }
}

/* Tiles at the edges overlap their neighbours. */
INLINE void copy_transposed(Kind kind, Patch p, float *out, int64_t pitch) {
    int64_t size = item_size(kind), height = 16 / size;
    int far = p.columns * p.column_stride > FAR_BYTES;
    for (int64_t column = 0; column < p.columns; column += LANES) {
        int64_t c = least(column, p.columns - LANES);
        const char *in = p.data + c * p.column_stride;
        for (int64_t row = 0; row < p.rows; row += height) {
            int64_t r = least(row, p.rows - height);
            /* The processor does not foresee a walk across so many streams. Four tiles share
             * their cache lines, so each fetches a quarter of those of the next columns. */
            for (int i = 0; far && i < LANES / 4; i++)
                __builtin_prefetch(in + (LANES + row / height % 4 * (LANES / 4) + i) *
                                   p.column_stride + r * size, 0, 2);
            transpose_tile(kind, in + r * size, p.column_stride, out + r * pitch + c, pitch);
        }
    }
}

INLINE void copy_kind(Kind kind, Patch p, void *out, int64_t pitch) {
    int64_t size = item_size(kind);
    if (p.column_stride == size && p.columns >= 4 * LANES && size == 1)
        copy_rows(kind, p, out, pitch, 4 * LANES);
    else if (p.column_stride == size && p.columns >= LANES)
        copy_rows(kind, p, out, pitch, LANES);
    else if (p.column_stride == size && p.columns >= 8 && LANES > 8)
        copy_rows(kind, p, out, pitch, LANES / 2);
    else if (p.column_stride == size && p.columns >= 4)
        copy_rows(kind, p, out, pitch, 4);
    else if (p.column_stride == 0)
        copy_repeated(kind, p, out, pitch);
    else if (kind <= FLOAT16 && p.row_stride == size && p.rows * size >= 16 && p.columns >= LANES)
        copy_transposed(kind, p, out, pitch);
    else
        copy_strided(kind, p, out, pitch);
}

static void copy(const Patch *patch, void *out, int64_t pitch) {
#define CASE(kind) case kind: copy_kind(kind, *patch, out, pitch); break
    switch (patch->kind) {
        CASE(FLOAT32); CASE(BFLOAT16); CASE(FLOAT16); CASE(BOOL); CASE(INT8); CASE(UINT8);
        CASE(INT16); CASE(UINT16); CASE(TABLE); CASE(INT32); CASE(UINT32);
    default: copy_kind(FLOAT64, *patch, out, pitch);
    }
#undef CASE
}
