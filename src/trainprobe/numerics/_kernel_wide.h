/* Scans float64 and 32- or 64-bit integers. Each block is first split into hash words and body
 * values, by loops that the compiler vectorises, and then summed in float64. */

enum { WIDE_ROWS = 8, WIDE_BLOCK = WIDE_ROWS * BUCKETS }; /* three such arrays fit the L1 cache */

#define TOP_BIT 0x8000000000000000u
#define DOUBLE_INFINITY 0x7FF0000000000000

/* Without the fold, two sign flips would add 2^63 twice and cancel. */
INLINE uint64_t fold(uint64_t bits) { return bits ^ (bits >> 32); }

INLINE uint64_t double_word(double x) {
    float narrow = (float)x + 0.0f;
    uint64_t word = narrow == x ? LOAD(uint32_t, &narrow) : fold(LOAD(uint64_t, &x) ^ DOUBLE_TAG);
    return x != x ? NAN_WORD : word;
}

INLINE uint64_t integer_word(uint64_t bits, int is_unsigned) {
    uint64_t size = is_unsigned || bits < TOP_BIT ? bits : -bits;
    /* Float32 holds it if no more than 24 bits lie between its highest and lowest set bits. */
    int exact = (size >> 24) < (size & -size) || size == 0;
    float narrow = is_unsigned ? (float)bits : (float)(int64_t)bits;
    return exact ? LOAD(uint32_t, &narrow) : fold(bits ^ INTEGER_TAG);
}

INLINE int is_fill(double x) {
    return (x <= FILL_BELOW) | ((x >= HALF_FILL_LOW) & (x <= HALF_FILL_HIGH));
}

/* Maps a double's bits to an integer with the same order, and back. */
INLINE int64_t ordered(int64_t bits) { return bits ^ ((bits >> 63) & INT64_MAX); }

INLINE int exponent_for(double peak) {
    /* Within 2^-400 to 2^400, squares and sums of 2^64 of them are normal numbers. */
    return peak > 0x1p400 ? EXPONENT_STEP : peak < 0x1p-400 ? -EXPONENT_STEP : 0;
}

INLINE double factor_for(const Moments *moments) {
    return moments->exponent > 0 ? 0x1p-600 : moments->exponent < 0 ? 0x1p600 : 1;
}

static void add_rare_doubles(Totals *t, const double *in, uint64_t index, int count,
                             uint64_t *words) {
    RowKey key = row_key(index / BUCKETS);
    for (int i = 0; i < count; i++, index++) {
        double x = in[i];
        if (index % BUCKETS == 0) key = row_key(index / BUCKETS);
        t->nan += x != x, t->posinf += x == INFINITY, t->neginf += x == -INFINITY;
        if (fabs(x) > 0x1p24 && x >= -0x1p63 && x < 0x1p64) {
            uint64_t whole = x < 0 ? (uint64_t)(int64_t)x : (uint64_t)x;
            if (x == (x < 0 ? (double)(int64_t)whole : (double)whole))
                words[i] = integer_word(whole, x > 0);
        }
        if (!is_fill(x)) continue;
        int bucket = (index % BUCKETS) ^ key.shuffle;
        t->fill_words[bucket % 2][bucket / 2] += key.weight;
        t->masked++;
        if (x == -INFINITY) continue;
        if (exponent_for(-x) > t->fills.exponent) raise_exponent(&t->fills, NULL, exponent_for(-x));
        x *= factor_for(&t->fills);
        t->fills.sum[i % MAX_LANES] += x;
        t->fills.squares[i % MAX_LANES] += x * x;
    }
}

INLINE void split_doubles(Totals *t, const double *restrict in, uint64_t index, int count,
                          uint64_t *restrict words, double *restrict body) {
    int64_t low = INT64_MAX, high = INT64_MIN, peak = 0, zeros = 0, rare = 0;
    for (int i = 0; i < count; i++) {
        double x = in[i];
        int64_t bits = ((const int64_t *)in)[i], size = bits & INT64_MAX;
        int64_t finite = -(int64_t)(size < DOUBLE_INFINITY);
        int64_t kept = finite & ((int64_t)is_fill(x) - 1);
        int64_t for_low = (ordered(bits) & finite) | (INT64_MAX & ~finite);
        int64_t for_high = (ordered(bits) & finite) | (INT64_MIN & ~finite);
        low = for_low < low ? for_low : low;
        high = for_high > high ? for_high : high;
        peak = (size & kept) > peak ? size & kept : peak;
        zeros += size == 0;
        rare |= ~kept | (fabs(x) > 0x1p24);
        words[i] = double_word(x);
        ((int64_t *)body)[i] = bits & kept;
    }
    t->zeros += zeros;
    if (low <= high) {
        low = ordered(low), high = ordered(high);
        add_range(t, LOAD(double, &low), LOAD(double, &high));
    }
    raise_exponent(&t->body, t->sketch, exponent_for(LOAD(double, &peak)));
    if (rare) add_rare_doubles(t, in, index, count, words);
}

INLINE void split_integers(Totals *t, const uint64_t *restrict in, int count, int is_unsigned,
                           uint64_t *restrict words, double *restrict body) {
    int64_t low = t->integer_low, high = t->integer_high, zeros = 0, large = 0;
    for (int i = 0; i < count; i++) {
        int64_t rank = (int64_t)(is_unsigned ? in[i] ^ TOP_BIT : in[i]);
        low = rank < low ? rank : low;
        high = rank > high ? rank : high;
        zeros += in[i] == 0;
        large |= (in[i] + (is_unsigned ? 0 : 1 << 24)) >> (is_unsigned ? 24 : 25);
    }
    t->integer_low = low, t->integer_high = high, t->zeros += zeros;
    /* Token ids and their like convert through int32, for which every variant has vectors. */
    for (int i = 0; !large && i < count; i++) {
        float narrow = (int32_t)in[i];
        words[i] = LOAD(uint32_t, &narrow), body[i] = narrow;
    }
    for (int i = 0; large && i < count; i++) {
        words[i] = integer_word(in[i], is_unsigned);
        body[i] = is_unsigned ? (double)in[i] : (double)(int64_t)in[i];
    }
}

INLINE void add_wide_rows(Totals *t, uint64_t first_row, int rows, const uint64_t *words,
                          const double *body, uint64_t *bucket_words) {
    enum { WIDTH = LANES / 2 };
    static const uint64_t to_top[] = {63, 62, 61, 60, 59, 58, 57, 56};
    RowKey keys[WIDE_ROWS];
    for (int r = 0; r < rows; r++) keys[r] = row_key(first_row + r);
    double factor = factor_for(&t->body);
    Doubles sum = {0}, squares = {0};
    for (int bucket = 0; bucket < BUCKETS; bucket += WIDTH) {
        Doubles sketch = LOAD(Doubles, t->sketch + bucket);
        Longs hashed = LOAD(Longs, bucket_words + bucket), shift = LOAD(Longs, to_top) - bucket;
        for (int r = 0; r < rows; r++) {
            uint32_t shuffle = keys[r].shuffle;
            int at = r * BUCKETS + (bucket ^ (shuffle & -WIDTH));
            Doubles x = (Doubles)exchange(LOAD(Floats, body + at), 2 * shuffle) * factor;
            Longs word = (Longs)exchange(LOAD(Floats, words + at), 2 * shuffle);
            Words weight = (Words){0} + keys[r].weight;
            hashed += multiply_even(word, weight) + (multiply_even(word >> 32, weight) << 32);
            sketch += (Doubles)((Longs)x ^ ((((Longs){0} + keys[r].signs) << shift) & TOP_BIT));
            sum += x;
            squares += x * x;
        }
        STORE(t->sketch + bucket, sketch);
        STORE(bucket_words + bucket, hashed);
    }
    STORE(t->body.sum, LOAD(Doubles, t->body.sum) + sum);
    STORE(t->body.squares, LOAD(Doubles, t->body.squares) + squares);
}

static void scan_wide(Totals *t, const void *data, uint64_t index, int64_t count, Kind kind) {
    uint64_t words[WIDE_BLOCK] ALIGNED, bucket_words[BUCKETS] ALIGNED = {0};
    double body[WIDE_BLOCK] ALIGNED;
    for (const uint64_t *in = data; count > 0;) {
        int begin = index % BUCKETS, taken = least(count, WIDE_BLOCK - begin);
        int end = begin + taken, rows = (end + BUCKETS - 1) / BUCKETS;
        for (int i = 0; i < begin; i++) words[i] = 0, body[i] = 0;
        for (int i = end; i < rows * BUCKETS; i++) words[i] = 0, body[i] = 0;
        if (kind == FLOAT64)
            split_doubles(t, (const double *)in, index, taken, words + begin, body + begin);
        else if (kind == UINT64)
            split_integers(t, in, taken, 1, words + begin, body + begin);
        else
            split_integers(t, in, taken, 0, words + begin, body + begin);
        add_wide_rows(t, index / BUCKETS, rows, words, body, bucket_words);
        in += taken, index += taken, count -= taken;
    }
    for (int b = 0; b < BUCKETS; b++) t->words[b % 2][b / 2] += bucket_words[b];
}
