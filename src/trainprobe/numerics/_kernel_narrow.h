/* Scans float32 values, a block at a time. A quick pass assumes ordinary values. A block that
 * proves to hold NaN, Inf, mask fills or extreme magnitudes is redone, from cache, with care. */

/* Fills lie between 2^15 and 2^128 in size; times this, their squares fit float32. */
#define FILL_SCALE 0x1p-70f

typedef enum {
    PLAIN,   /* assumes ordinary values */
    SCALED,  /* and that they are all tiny, or huge */
    MASKED,  /* assumes ordinary values and fills of one known value */
    CAREFUL, /* assumes nothing */
    PARTIAL, /* the same, for one row that holds zeros outside [begin, end) */
} Mode;

typedef struct {
    uint32_t signs[2][BLOCK_ROWS], weight[BLOCK_ROWS];
    /* The shuffle in two parts: where in the block the vector of the first buckets lies, and how
     * its lanes are exchanged. */
    uint32_t start[BLOCK_ROWS], shuffle[BLOCK_ROWS];
    const char *ahead; /* memory to fetch meanwhile */
} BlockKeys;

typedef struct {
    Floats sketch[BUCKETS / LANES];
    Longs words[2][BUCKETS / LANES], fill_words[2][BUCKETS / LANES];
    Floats low, high, sum, squares, fill_low, fill_high, fill_sum, fill_squares;
    Ints zeros, numbers, posinf, neginf, masked;
} BlockSums;

INLINE void make_keys(BlockKeys *restrict keys, const uint64_t *numbers, uint64_t first, int rows) {
    for (int r = 0; r < rows; r++) {
        RowKey key = row_key(numbers ? numbers[r] : first + r);
        keys->signs[0][r] = (uint32_t)key.signs;
        keys->signs[1][r] = (uint32_t)(key.signs >> 32);
        keys->weight[r] = key.weight;
        keys->start[r] = r * BUCKETS + (key.shuffle & -LANES);
        keys->shuffle[r] = key.shuffle % LANES;
    }
}

INLINE float lowest(Floats x) {
    for (int step = LANES / 2; step; step /= 2) x = lower(x, exchange(x, step));
    return x[0];
}

INLINE float highest(Floats x) { return -lowest(-x); }

INLINE int32_t total(Ints x) {
    for (int step = LANES / 2; step; step /= 2) x += (Ints)exchange((Floats)x, step);
    return x[0];
}

#ifndef OWN_ROW_STEPS
/* A vector of a row, widened, with its lanes exchanged. */
INLINE Floats load_exchanged(Kind kind, const char *data, uint32_t shuffle) {
    if (kind == FLOAT32) return exchange(LOAD(Floats, data), shuffle);
    Shorts halves = LOAD(Shorts, data);
    return exchange(kind == FLOAT16 ? from_halves(halves) : from_bfloats(halves), shuffle);
}

/* Adds lane i of x, or subtracts it if bit `first` + i of the signs is set. */
INLINE Floats add_signed(Floats sum, Floats x, const uint8_t *signs, int first) {
    Words tops = ((Words){0} + LOAD(uint32_t, signs)) << (Words)(31 - first - lane_numbers());
    return sum + (Floats)((Words)x ^ (tops & 0x80000000));
}
#endif

/* Lanes are in bucket order throughout. `kind` and `mode` are constants once this is inlined. */
INLINE void pass(BlockSums *restrict out, const char *data, Kind kind, const BlockKeys *keys,
                 int rows, Mode mode, float scale, float known_fill, int begin, int end) {
    const Floats zero = {0}, top = splat(INFINITY), largest = splat(FLT_MAX);
    const int careful = mode >= CAREFUL, size = item_size(kind);
    /* A careful pass has more sums to keep in registers. */
    const int strips = careful ? 1 : mode == MASKED ? STRIPS / 2 : STRIPS;
    Floats low = top, high = -top, fill_low = zero, fill_high = -top;
    Ints zeros = {0}, numbers = {0}, posinf = {0}, neginf = {0}, masked = {0};
    out->sum = out->squares = out->fill_sum = out->fill_squares = zero;

    for (int first = 0; first < BUCKETS; first += strips * LANES) {
        Floats sketch[STRIPS] = {0}, sum = zero, squares = zero;
        Floats fill_sum = zero, fill_squares = zero;
        Longs even[STRIPS] = {0}, odd[STRIPS] = {0};
        Longs fill_even[STRIPS] = {0}, fill_odd[STRIPS] = {0};
        const uint8_t *signs = (const uint8_t *)keys->signs[first / 32] + first % 32 / 8;
        const int first_sign = LANES < 8 ? first % 8 : 0;
        const char *ahead = keys->ahead + first * rows * size;
        for (size_t r = 0; r < (size_t)rows; r++) {
            size_t start = keys->start[r] ^ (size_t)first;
            uint32_t shuffle = keys->shuffle[r];
            Words weight = (Words){0} + keys->weight[r];
            Floats row_low = top, row_high = -top, row_sum = zero, row_squares = zero;
#pragma GCC unroll 4
            for (int s = 0; s < strips; s++) {
                size_t at = start ^ (s * LANES);
                if (s * LANES * size % 64 == 0)
                    __builtin_prefetch(ahead + (r * strips + s) * LANES * size);
                /* Adding zero turns -0 into +0. */
                Floats x = load_exchanged(kind, data + at * size, shuffle) + zero;
                Floats word = x, for_low = x, for_high = x;
                zeros = tally(zeros, equal(x, zero));
                Mask fill = equal(x, splat(known_fill));
                if (mode == MASKED) {
                    for_low = choose(fill, top, x);
                    x = choose(fill, zero, x);
                } else if (careful) {
                    Mask number = equal(x, x);
                    Mask finite = at_most((Floats)((Ints)x & INT32_MAX), largest);
                    fill = at_most(x, splat(HALF_FILL_HIGH));
                    fill = both(fill, at_most(splat(HALF_FILL_LOW), x));
                    fill = either(fill, at_most(x, splat(FILL_BELOW)));
                    Mask body = except(finite, fill), finite_fill = both(finite, fill);
                    if (mode == PARTIAL) {
                        Ints lane = (lane_numbers() ^ (int32_t)shuffle) + (int32_t)at;
                        Floats place = __builtin_convertvector(lane, Floats);
                        body = both(body, at_most(splat(begin), place));
                        body = except(body, at_most(splat(end), place));
                    }
                    numbers = tally(numbers, number);
                    posinf = tally(posinf, equal(x, top));
                    neginf = tally(neginf, equal(x, -top));
                    word = choose(number, x, (Floats)((Words){0} + NAN_WORD));

                    Floats f = choose(finite_fill, x, zero);
                    fill_low = lower(fill_low, f);
                    fill_high = higher(fill_high, choose(finite_fill, x, -top));
                    f *= FILL_SCALE;
                    fill_sum += f;
                    fill_squares += f * f;

                    for_low = choose(body, x, top);
                    for_high = choose(body, x, -top);
                    x = choose(body, x, zero);
                }
                if (mode >= MASKED) {
                    Longs fill_weight = (Longs)choose(fill, (Floats)weight, zero);
                    fill_even[s] += fill_weight & UINT32_MAX;
                    fill_odd[s] += fill_weight >> 32;
                    masked = tally(masked, fill);
                }
                if (mode == SCALED || careful) x *= scale;
                even[s] += multiply_even((Longs)word, weight);
                odd[s] += multiply_even((Longs)word >> 32, weight);
                const uint8_t *own = signs + 4 * (r + s * LANES / 32 * BLOCK_ROWS);
                sketch[s] = add_signed(sketch[s], x, own, first_sign + s * LANES % 32);
                /* Combined within the row first, so that rows do not wait for each other. */
                row_low = s ? lower(row_low, for_low) : for_low;
                row_high = s ? higher(row_high, for_high) : for_high;
                row_sum = s ? row_sum + x : x;
                row_squares = s ? row_squares + x * x : x * x;
            }
            low = lower(low, row_low);
            high = higher(high, row_high);
            sum += row_sum;
            squares += row_squares;
        }
        out->sum += sum, out->squares += squares;
        for (int s = 0; s < strips; s++) {
            out->sketch[first / LANES + s] = sketch[s];
            out->words[0][first / LANES + s] = even[s];
            out->words[1][first / LANES + s] = odd[s];
            if (mode < MASKED) continue;
            out->fill_words[0][first / LANES + s] = fill_even[s];
            out->fill_words[1][first / LANES + s] = fill_odd[s];
        }
        if (careful) out->fill_sum += fill_sum, out->fill_squares += fill_squares;
    }
    out->low = low, out->high = high, out->zeros = zeros, out->masked = masked;
    if (careful) {
        out->fill_low = fill_low, out->fill_high = fill_high;
        out->numbers = numbers, out->posinf = posinf, out->neginf = neginf;
    }
}

/* A factor that keeps the squares of a block's largest values, and their sum, inside float32. */
INLINE float scale_for(float low, float high) {
    float peak = -low > high ? -low : high;
    return peak > 0x1p55f ? 0x1p-80f : peak > 0 && peak < 0x1p-40f ? 0x1p96f : 1;
}

INLINE void add_floats(double *restrict sums, const void *restrict floats, int n, double factor) {
#pragma GCC unroll 1
    for (int i = 0; i < n; i++) sums[i] += ((const float *)floats)[i] * factor;
}

INLINE void add_words(void *sums, const void *words) {
    for (size_t at = 0; at < BUCKETS * sizeof(uint64_t); at += sizeof(Longs)) {
        char *sum = (char *)sums + at;
        STORE(sum, LOAD(Longs, sum) + LOAD(Longs, (const char *)words + at));
    }
}

INLINE void add_range(Totals *t, double low, double high) {
    t->low = low < t->low ? low : t->low;
    t->high = high > t->high ? high : t->high;
}

INLINE void add_body(Totals *t, const BlockSums *b, float low, float high, double factor) {
    add_words(t->words, b->words);
    add_floats(t->sketch, b->sketch, BUCKETS, factor);
    add_floats(t->body.sum, &b->sum, LANES, factor);
    add_floats(t->body.squares, &b->squares, LANES, factor * factor);
    add_range(t, low, high);
    t->zeros += total(b->zeros);
}

static __attribute__((noinline)) void scan_carefully(Totals *t, const char *data, Kind kind,
                                                     const BlockKeys *keys, int begin, int end) {
    int rows = (end + BUCKETS - 1) / BUCKETS, padding = rows * BUCKETS - (end - begin);
    float widened[BLOCK] ALIGNED;
    if (padding || kind != FLOAT32) {
        /* Part of a row is copied too, so that nothing outside the tensor is read. */
        if (padding) memset(widened, 0, BUCKETS * sizeof(float));
        copy(&(Patch){data, 1, end - begin, 0, item_size(kind), kind, NULL}, widened + begin, 0);
        data = (const char *)widened;
    }
    BlockSums b;
    float low, high, used;
    do {
        used = t->scale;
        if (padding)
            pass(&b, data, FLOAT32, keys, 1, PARTIAL, used, 0, begin, end);
        else
            pass(&b, data, FLOAT32, keys, rows, CAREFUL, used, 0, 0, 0);
        low = lowest(b.low), high = highest(b.high);
        t->scale = scale_for(low, high);
    } while (t->scale != used);
    add_body(t, &b, low, high, 1.0 / used);
    t->zeros -= padding;

    int nan = rows * BUCKETS - total(b.numbers), masked = total(b.masked);
    int posinf = total(b.posinf), neginf = total(b.neginf);
    t->nan += nan, t->posinf += posinf, t->neginf += neginf, t->masked += masked;
    if (masked) add_words(t->fill_words, b.fill_words);
    t->fill = neginf && neginf == masked ? -INFINITY : 0;
    if (masked > neginf) {
        float fill_low = lowest(b.fill_low), fill_high = highest(b.fill_high);
        if (!neginf && fill_low == fill_high) t->fill = fill_low;
        double factor = 1.0 / FILL_SCALE;
        add_floats(t->fills.sum, &b.fill_sum, LANES, factor);
        add_floats(t->fills.squares, &b.fill_squares, LANES, factor * factor);
        add_range(t, fill_low, fill_high);
    }
    t->careful = nan || posinf || (masked && (!t->fill || used != 1)) || low <= HALF_FILL_HIGH;
}

INLINE void add_equal_fills(Totals *t, const BlockSums *b, double fill) {
    int masked = total(b->masked);
    if (!masked) return;
    t->masked += masked;
    add_words(t->fill_words, b->fill_words);
    if (fill == -INFINITY) {
        t->neginf += masked;
    } else {
        t->fills.sum[0] += masked * fill, t->fills.squares[0] += masked * fill * fill;
        add_range(t, fill, fill);
    }
}

/* Bets that a block is like the last. Returns 0, having added nothing, if it is not. */
INLINE int scan_quickly(Totals *t, const char *data, Kind kind, const BlockKeys *keys, int rows) {
    BlockSums b;
    float scale = t->scale, fill = t->fill;
    if (fill)
        pass(&b, data, kind, keys, rows, MASKED, 1, fill, 0, 0);
    else if (scale != 1 && kind != FLOAT16)
        pass(&b, data, kind, keys, rows, SCALED, scale, 0, 0, 0);
    else
        pass(&b, data, kind, keys, rows, PLAIN, 1, 0, 0, 0);
    float low = lowest(b.low), high = highest(b.high);
    /* A NaN or an infinity anywhere makes this NaN. */
    Floats poisoned = b.sum - b.sum;
    if (total(poisoned != poisoned) || low <= HALF_FILL_HIGH) return 0;
    if (scale_for(low, high) != scale && (low || high)) return 0;
    add_body(t, &b, low, high, scale == 1 ? 1 : 1.0 / scale);
    if (fill) add_equal_fills(t, &b, fill);
    return 1;
}

static __attribute__((noinline)) void scan_block(Totals *t, const char *data, Kind kind,
                                                 const BlockKeys *keys, int rows) {
    int done = t->careful         ? 0
               : kind == FLOAT32  ? scan_quickly(t, data, FLOAT32, keys, rows)
               : kind == BFLOAT16 ? scan_quickly(t, data, BFLOAT16, keys, rows)
                                  : scan_quickly(t, data, FLOAT16, keys, rows);
    if (!done) scan_carefully(t, data, kind, keys, 0, rows * BUCKETS);
}

static void scan_narrow(Totals *t, const void *start, uint64_t index, int64_t count, Kind kind) {
    BlockKeys keys ALIGNED;
    for (const char *data = start; count > 0;) {
        int begin = index % BUCKETS, partial = begin || count < BUCKETS;
        int rows = partial ? 1 : least(count / BUCKETS, BLOCK_ROWS);
        int taken = least(count, rows * BUCKETS - begin);
        make_keys(&keys, NULL, index / BUCKETS, rows);
        keys.ahead = data + BLOCK * item_size(kind);
        if (partial)
            scan_carefully(t, data, kind, &keys, begin, begin + taken);
        else
            scan_block(t, data, kind, &keys, rows);
        data += taken * item_size(kind), index += taken, count -= taken;
    }
}

static void scan_rows(Totals *t, const void *data, const uint64_t *numbers, int rows, Kind kind,
                      const void *ahead) {
    BlockKeys keys ALIGNED;
    make_keys(&keys, numbers, 0, rows);
    keys.ahead = ahead;
    scan_block(t, data, kind, &keys, rows);
}
