/* Scans float32 values, a block at a time. A quick pass assumes ordinary values. A block that
 * proves to hold NaN, Inf, mask fills or extreme magnitudes is redone, from cache, with care. */

/* Fills lie between 2^15 and 2^128 in size; times this, their squares fit float32. */
#define FILL_SCALE 0x1p-70f

typedef struct {
    uint32_t signs[2][BLOCK_ROWS], weight[BLOCK_ROWS], shuffle[BLOCK_ROWS];
} BlockKeys;

typedef struct {
    Floats sketch[BUCKETS / LANES];
    Longs words[2][BUCKETS / LANES], fill_words[2][BUCKETS / LANES];
    Floats low, high, sum, squares, fill_low, fill_high, fill_sum, fill_squares;
    Ints zeros, nan, infinite, neginf, masked;
} BlockSums;

INLINE void make_keys(BlockKeys *keys, uint64_t first_row, int rows) {
    for (int r = 0; r < rows; r++) {
        RowKey key = row_key(first_row + r);
        keys->signs[0][r] = (uint32_t)key.signs;
        keys->signs[1][r] = (uint32_t)(key.signs >> 32);
        keys->weight[r] = key.weight;
        keys->shuffle[r] = key.shuffle;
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

/* Lanes are in bucket order throughout. With `careful`, only positions in [begin, end) count. */
INLINE void pass(BlockSums *restrict out, const float *data, const BlockKeys *keys, int rows,
                 const int careful, int begin, int end, float scale) {
    const Floats zero = {0}, top = splat(INFINITY);
    Floats low = top, high = -top, fill_low = top, fill_high = -top;
    Floats sum = zero, squares = zero, fill_sum = zero, fill_squares = zero;
    Ints zeros = {0}, nan = {0}, infinite = {0}, neginf = {0}, masked = {0};
    /* The careful pass has more sums to keep in registers. */
    const int strips = careful ? 1 : STRIPS;

    for (int first = 0; first < BUCKETS; first += strips * LANES) {
        Floats sketch[STRIPS] = {0};
        Longs even[STRIPS] = {0}, odd[STRIPS] = {0}, fill_even = {0}, fill_odd = {0};
        for (int r = 0; r < rows; r++) {
            uint32_t shuffle = keys->shuffle[r];
            Words weight = (Words){0} + keys->weight[r];
            Floats row_low, row_high, row_sum, row_squares;
#pragma GCC unroll 4
            for (int s = 0; s < strips; s++) {
                int bucket = first + s * LANES;
                int at = r * BUCKETS + (bucket ^ (shuffle & -LANES));
                if (bucket % 16 == 0) __builtin_prefetch(data + BLOCK + r * BUCKETS + bucket);
                /* Adding zero turns -0 into +0. */
                Floats x = exchange(LOAD(Floats, data + at), shuffle) + zero;
                Floats word = x, for_low = x, for_high = x;
                if (careful) {
                    Ints position = (lane_numbers() ^ (int32_t)(shuffle % LANES)) + (at - begin);
                    Ints inside = (Words)position < (uint32_t)(end - begin);
                    zeros -= inside & (x == zero);
                    x = (Floats)((Ints)x & inside);
                    Ints size = (Ints)x & INT32_MAX, is_nan = size > (Ints)top;
                    Ints fill = (x <= (float)FILL_BELOW) |
                                ((x >= (float)HALF_FILL_LOW) & (x <= (float)HALF_FILL_HIGH));
                    Ints finite = inside & (size < (Ints)top);
                    Ints body = finite & ~fill, finite_fill = finite & fill;
                    nan -= is_nan;
                    infinite -= size == (Ints)top;
                    neginf -= x == -top;
                    masked -= fill;
                    word = choose(is_nan, (Floats)((Words){0} + NAN_WORD), x);

                    Longs fill_weight = (Longs)((Words)fill & weight);
                    fill_even += fill_weight & UINT32_MAX;
                    fill_odd += fill_weight >> 32;
                    Floats f = choose(finite_fill, x, zero);
                    fill_low = lower(fill_low, f);
                    fill_high = higher(fill_high, choose(finite_fill, x, -top));
                    f *= FILL_SCALE;
                    fill_sum += f;
                    fill_squares += f * f;

                    for_low = choose(body, x, top);
                    for_high = choose(body, x, -top);
                    x = choose(body, x, zero) * scale;
                } else {
                    zeros -= x == zero;
                }
                even[s] += multiply_even((Longs)word, weight);
                odd[s] += multiply_even((Longs)word >> 32, weight);
                Words signs = ((Words){0} + keys->signs[bucket / 32][r])
                              << (Words)(31 - bucket % 32 - lane_numbers());
                sketch[s] += (Floats)((Words)x ^ (signs & 0x80000000));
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
        for (int s = 0; s < strips; s++) {
            out->sketch[first / LANES + s] = sketch[s];
            out->words[0][first / LANES + s] = even[s];
            out->words[1][first / LANES + s] = odd[s];
        }
        if (careful) {
            out->fill_words[0][first / LANES] = fill_even;
            out->fill_words[1][first / LANES] = fill_odd;
        }
    }
    out->low = low, out->high = high, out->sum = sum, out->squares = squares, out->zeros = zeros;
    if (careful) {
        out->fill_low = fill_low, out->fill_high = fill_high;
        out->fill_sum = fill_sum, out->fill_squares = fill_squares;
        out->nan = nan, out->infinite = infinite, out->neginf = neginf, out->masked = masked;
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

static __attribute__((noinline)) void scan_carefully(Totals *t, const float *data,
                                                     const BlockKeys *keys, int begin, int end) {
    BlockSums b;
    float low, high, used;
    do {
        used = t->scale;
        pass(&b, data, keys, (end + BUCKETS - 1) / BUCKETS, 1, begin, end, used);
        low = lowest(b.low), high = highest(b.high);
        t->scale = scale_for(low, high);
    } while (t->scale != used);
    add_body(t, &b, low, high, 1.0 / used);

    int nan = total(b.nan), infinite = total(b.infinite), masked = total(b.masked);
    int neginf = total(b.neginf);
    t->nan += nan, t->posinf += infinite - neginf, t->neginf += neginf, t->masked += masked;
    if (masked) add_words(t->fill_words, b.fill_words);
    if (masked > neginf) {
        double factor = 1.0 / FILL_SCALE;
        add_floats(t->fills.sum, &b.fill_sum, LANES, factor);
        add_floats(t->fills.squares, &b.fill_squares, LANES, factor * factor);
        add_range(t, lowest(b.fill_low), highest(b.fill_high));
    }
    t->careful = nan || infinite || used != 1 || masked || low <= HALF_FILL_HIGH;
}

INLINE int scan_quickly(Totals *t, const float *data, const BlockKeys *keys, int rows) {
    BlockSums b;
    pass(&b, data, keys, rows, 0, 0, 0, 1);
    float low = lowest(b.low), high = highest(b.high);
    if (total(b.sum != b.sum) || low <= HALF_FILL_HIGH || scale_for(low, high) != 1) return 0;
    add_body(t, &b, low, high, 1);
    return 1;
}

static void scan_narrow(Totals *t, const float *data, uint64_t index, int64_t count) {
    BlockKeys keys ALIGNED;
    while (count > 0) {
        int begin = index % BUCKETS, taken;
        if (begin || count < BUCKETS) {
            /* Part of a row is copied, so that nothing outside the tensor is read. */
            float row[BUCKETS] ALIGNED = {0};
            taken = least(count, BUCKETS - begin);
            memcpy(row + begin, data, taken * sizeof(float));
            make_keys(&keys, index / BUCKETS, 1);
            scan_carefully(t, row, &keys, begin, begin + taken);
        } else {
            int rows = least(count / BUCKETS, BLOCK_ROWS);
            taken = rows * BUCKETS;
            make_keys(&keys, index / BUCKETS, rows);
            if (t->careful || !scan_quickly(t, data, &keys, rows))
                scan_carefully(t, data, &keys, 0, taken);
        }
        data += taken, index += taken, count -= taken;
    }
}
