/* Cuts a strided tensor into whole rows, or else into runs of consecutive logical indices, and
 * feeds them to a variant. */
#include "_kernel.h"

#include <pthread.h>
#include <stdlib.h>

enum {
    /* A task's bounds depend on the tensor alone, so the result does not depend on threads. */
    TASK_MINIMUM = 1 << 18,
    MAX_TASKS = 256,
    THREAD_MINIMUM = 1 << 19, /* elements that repay the start of a thread */
    MAX_THREADS = 32,         /* more do not add memory bandwidth */
    STAGE = 2 * BLOCK,        /* elements gathered at a time; they stay in the L1 cache */
    /* A transpose is gathered in panels, which stay in the L2 cache, if its rows are long or
     * would share a few cache sets. */
    CLASHING_ROW = 512,
    PANEL_ROWS = 64,
    PANEL_COLUMNS = 1024,
    PANEL_PITCH = PANEL_COLUMNS + 16, /* a power of two would put all rows in one cache set */
};

typedef struct {
    const Tensor *tensor;
    enum { IN_PLACE, STAGED, PANELS, ROWS } route;
    int dense;     /* for ROWS: the elements fill one stretch of memory, in some order */
    int64_t run;   /* elements in each run of consecutive logical indices */
    int64_t stage; /* elements that the route gathers at a time */
    int64_t task_size, tasks, next_task;
    Totals *results;
} Plan;

static void clear(Totals *t, Kind kind) {
    memset(t, 0, sizeof *t);
    t->low = INFINITY, t->high = -INFINITY;
    t->integer_low = INT64_MAX, t->integer_high = INT64_MIN;
    t->body.exponent = t->fills.exponent = kind == FLOAT64 ? -EXPONENT_STEP : 0;
    t->scale = 1;
}

void raise_exponent(Moments *moments, double *sketch, int exponent) {
    if (exponent <= moments->exponent) return;
    double factor = ldexp(1, moments->exponent - exponent);
    for (int i = 0; i < MAX_LANES; i++) {
        moments->sum[i] *= factor;
        moments->squares[i] = moments->squares[i] * factor * factor;
    }
    for (int b = 0; sketch && b < BUCKETS; b++) sketch[b] *= factor;
    moments->exponent = exponent;
}

static void add_moments(Moments *to, double *to_sketch, Moments *from, double *from_sketch) {
    raise_exponent(to, to_sketch, from->exponent);
    raise_exponent(from, from_sketch, to->exponent);
    for (int i = 0; i < MAX_LANES; i++)
        to->sum[i] += from->sum[i], to->squares[i] += from->squares[i];
    for (int b = 0; to_sketch && b < BUCKETS; b++) to_sketch[b] += from_sketch[b];
}

static void add_totals(Totals *to, Totals *from) {
    for (int b = 0; b < BUCKETS; b++) {
        to->words[b % 2][b / 2] += from->words[b % 2][b / 2];
        to->fill_words[b % 2][b / 2] += from->fill_words[b % 2][b / 2];
    }
    add_moments(&to->body, to->sketch, &from->body, from->sketch);
    add_moments(&to->fills, NULL, &from->fills, NULL);
    if (from->low < to->low) to->low = from->low;
    if (from->high > to->high) to->high = from->high;
    if (from->integer_low < to->integer_low) to->integer_low = from->integer_low;
    if (from->integer_high > to->integer_high) to->integer_high = from->integer_high;
    to->nan += from->nan, to->posinf += from->posinf, to->neginf += from->neginf;
    to->zeros += from->zeros, to->masked += from->masked;
}

/* Drops dimensions of size 1, joins those that step as one, and pads to at least two. */
static void simplify(Tensor *t) {
    int rank = 0;
    for (int d = 0; d < t->rank; d++) {
        Dim dim = t->dims[d], *inner = rank ? &t->dims[rank - 1] : NULL;
        if (dim.size == 1) continue;
        if (inner && dim.stride == inner->size * inner->stride &&
            dim.index_stride == inner->size * inner->index_stride)
            inner->size *= dim.size;
        else
            t->dims[rank++] = dim;
    }
    if (rank == 0) t->dims[rank++] = (Dim){1, item_size(t->kind), 1};
    if (rank == 1) t->dims[rank++] = (Dim){1, 0, t->dims[0].size};
    t->rank = rank;
}

/* An element, found by its position in the tensor's own row-major order. */
typedef struct {
    const char *data;
    uint64_t index;
    int64_t at[MAX_DIMS];
} Cursor;

static void seek(const Tensor *t, int64_t position, Cursor *c) {
    c->data = t->data, c->index = t->offset;
    for (int d = 0; d < t->rank; d++) {
        const Dim *dim = &t->dims[d];
        int64_t outer = position < dim->size ? 0 : position / dim->size;
        c->at[d] = position - outer * dim->size;
        c->data += c->at[d] * dim->stride;
        c->index += c->at[d] * dim->index_stride;
        position = outer;
    }
}

/* Moves along dimension d, at most to its end, and carries into the outer ones. */
INLINE void advance(const Tensor *t, Cursor *c, int d, int64_t steps) {
    for (; d < t->rank; d++, steps = 1) {
        const Dim *dim = &t->dims[d];
        int wraps = c->at[d] + steps == dim->size;
        if (wraps) steps = -c->at[d];
        c->at[d] += steps, c->data += steps * dim->stride, c->index += steps * dim->index_stride;
        if (!wraps) return;
    }
}

INLINE void scan(const Plan *plan, Totals *totals, const void *data, uint64_t index, int64_t n) {
    const Tensor *t = plan->tensor;
    Kind narrow = plan->route == IN_PLACE ? t->kind : FLOAT32;
    if (is_wide(t->kind))
        t->variant->scan_wide(totals, data, index, n, t->kind);
    else
        t->variant->scan_narrow(totals, data, index, n, narrow);
}

INLINE Patch patch_at(const Tensor *t, const char *data, int64_t rows, int64_t columns) {
    return (Patch){data, rows, columns, t->dims[1].stride, t->dims[0].stride, t->kind, t->table};
}

static void gather(const Tensor *t, Cursor *c, int64_t count, char *out) {
    int64_t width = t->dims[0].size;
    while (count > 0) {
        int whole_rows = c->at[0] == 0 && count >= width;
        int64_t rows = 1, columns = least(count, width - c->at[0]);
        if (whole_rows) {
            rows = t->dims[1].size - c->at[1];
            if (rows * width > count) rows = count / width;
        }
        Patch patch = patch_at(t, c->data, rows, columns);
        t->variant->copy(&patch, out, columns);
        advance(t, c, whole_rows, whole_rows ? rows : columns);
        out += rows * columns * scanned_size(t->kind), count -= rows * columns;
    }
}

static void scan_panels(const Plan *plan, Cursor *c, int64_t count, char *stage, Totals *totals) {
    const Tensor *t = plan->tensor;
    int64_t width = t->dims[0].size;
    for (int64_t left = count / width, rows; left > 0; left -= rows) {
        rows = least(least(left, PANEL_ROWS), t->dims[1].size - c->at[1]);
        for (int64_t first = 0; first < width; first += PANEL_COLUMNS) {
            int64_t columns = least(PANEL_COLUMNS, width - first);
            Patch patch = patch_at(t, c->data + first * t->dims[0].stride, rows, columns);
            t->variant->copy(&patch, stage, PANEL_PITCH);
            for (int64_t r = 0; r < rows; r++)
                scan(plan, totals, stage + r * PANEL_PITCH * scanned_size(t->kind),
                     c->index + r * t->dims[1].index_stride + first, columns);
        }
        advance(t, c, 1, rows);
    }
}

static void scan_by_rows(const Plan *plan, Cursor *c, int64_t position, int64_t count, char *stage,
                         Totals *totals) {
    const Tensor *t = plan->tensor;
    const Dim *across = &t->dims[1];
    int64_t size = item_size(t->kind), step = t->dims[0].stride;
    int in_place = plan->dense && step == size && t->kind <= FLOAT16;
    /* A dense tensor is used up in stretches as long as a row reaches. The next is fetched. */
    int64_t lead = !plan->dense ? 0 : step * BUCKETS > BLOCK * size ? step * BUCKETS : BLOCK * size;
    for (int rows; count > 0; count -= rows * BUCKETS, position += rows * BUCKETS) {
        uint64_t numbers[BLOCK_ROWS];
        const char *data = in_place ? c->data : stage;
        rows = least(count / BUCKETS, BLOCK_ROWS);
        for (int r = 0, n; r < rows; r += n) {
            n = least(rows - r, across->size - c->at[1]);
            for (int i = 0; i < n; i++)
                numbers[r + i] = (c->index + i * across->index_stride) / BUCKETS;
            Patch patch = patch_at(t, c->data, n, BUCKETS);
            if (!in_place) t->variant->copy(&patch, stage + r * BUCKETS * sizeof(float), BUCKETS);
            advance(t, c, 1, n);
        }
        const char *ahead = lead ? t->data + position * size + lead : data;
        t->variant->scan_rows(totals, data, numbers, rows, in_place ? t->kind : FLOAT32, ahead);
    }
}

static void run_task(const Plan *plan, int64_t task, char *stage, Totals *totals) {
    const Tensor *t = plan->tensor;
    int64_t position = task * plan->task_size;
    int64_t left = least(plan->task_size, t->count - position);
    Cursor c;
    seek(t, position, &c);
    clear(totals, t->kind);
    if (plan->route == ROWS) {
        scan_by_rows(plan, &c, position, left, stage, totals);
        return;
    }
    if (plan->route == PANELS) {
        scan_panels(plan, &c, left, stage, totals);
        return;
    }
    for (int64_t in_run = plan->run - position % plan->run; left > 0;) {
        int64_t count = least(left, in_run);
        uint64_t index = c.index;
        if (plan->route == IN_PLACE) {
            count = least(count, t->dims[0].size - c.at[0]);
            scan(plan, totals, c.data, index, count);
            advance(t, &c, 0, count);
        } else {
            count = least(count, plan->stage);
            gather(t, &c, count, stage);
            scan(plan, totals, stage, index, count);
        }
        left -= count;
        in_run = in_run == count ? plan->run : in_run - count;
    }
}

static int has_whole_rows(const Tensor *t) {
    uint64_t bits = t->offset | (uint64_t)t->dims[0].size;
    for (int d = 1; d < t->rank; d++) bits |= t->dims[d].index_stride;
    return t->dims[0].index_stride == 1 && bits % BUCKETS == 0;
}

/* Whole rows can be taken in any order. This makes a row the innermost dimension, and sorts the
 * others by their strides. Returns whether the tensor is dense. */
static int order_by_memory(Tensor *t) {
    Dim row = t->dims[0];
    if (row.size > BUCKETS)
        t->dims[t->rank++] = (Dim){row.size / BUCKETS, row.stride * BUCKETS, BUCKETS};
    t->dims[0].size = BUCKETS;
    if (t->rank > 2 && t->dims[1].size == 1) t->dims[1] = t->dims[--t->rank];
    for (int d = 2; d < t->rank; d++)
        for (int e = d; e > 1 && llabs(t->dims[e].stride) < llabs(t->dims[e - 1].stride); e--) {
            Dim outer = t->dims[e - 1];
            t->dims[e - 1] = t->dims[e], t->dims[e] = outer;
        }
    int64_t filled = item_size(t->kind);
    for (int d = 1; d <= t->rank; d++) {
        if (row.stride == filled) filled *= BUCKETS;
        if (d == t->rank || t->dims[d].stride != filled) break;
        filled *= t->dims[d].size;
    }
    return filled == t->count * item_size(t->kind);
}

static Plan make_plan(Tensor *t) {
    Plan plan = {.tensor = t, .route = STAGED, .run = 1, .stage = STAGE};
    for (int d = 0; d < t->rank && t->dims[d].index_stride == (uint64_t)plan.run; d++)
        plan.run *= t->dims[d].size;
    int64_t size = item_size(t->kind), width = t->dims[0].size, unit = STAGE;
    int aligned = (uintptr_t)t->data % size == 0, adjacent = t->dims[0].stride == size;
    int is_long = width >= BLOCK || width == t->count;
    if (!is_wide(t->kind) && !(adjacent && is_long) && has_whole_rows(t)) {
        plan.route = ROWS, plan.dense = order_by_memory(t) && aligned;
    } else if (adjacent) {
        if ((t->kind <= FLOAT16 || size == 8) && width >= least(plan.run, BLOCK) && aligned)
            plan.route = IN_PLACE;
    } else if (t->dims[0].stride != 0 && t->dims[1].stride == size && plan.run >= width) {
        unit = plan.stage = PANEL_ROWS * width;
        if (width > PANEL_COLUMNS || width % CLASHING_ROW == 0)
            plan.route = PANELS, plan.stage = PANEL_ROWS * PANEL_PITCH;
        else if (unit < STAGE)
            unit = plan.stage = STAGE / unit * unit;
    }
    plan.task_size = t->count, plan.tasks = 1;
    if (t->count > TASK_MINIMUM) {
        int64_t wanted = t->count / MAX_TASKS > TASK_MINIMUM ? t->count / MAX_TASKS : TASK_MINIMUM;
        plan.task_size = (wanted + unit - 1) / unit * unit;
        plan.tasks = (t->count + plan.task_size - 1) / plan.task_size;
    }
    return plan;
}

/* Takes tasks until none is left. A thread inherits the floating-point mode of its creator. */
static void *work(void *argument) {
    Plan *plan = argument;
    uint64_t small[STAGE] ALIGNED;
    void *large = NULL;
    size_t bytes = plan->stage * scanned_size(plan->tensor->kind);
    if (bytes > sizeof small && posix_memalign(&large, 64, bytes)) return NULL;
    for (int64_t task;
         (task = __atomic_fetch_add(&plan->next_task, 1, __ATOMIC_RELAXED)) < plan->tasks;)
        run_task(plan, task, large ? large : (void *)small, &plan->results[task]);
    free(large);
    return NULL;
}

int walk(Tensor *tensor, int threads, Totals *totals) {
    if (tensor->count == 0) {
        clear(totals, tensor->kind);
        return 0;
    }
    simplify(tensor);
    Plan plan = make_plan(tensor);
    plan.results = plan.tasks == 1 ? totals : malloc(plan.tasks * sizeof(Totals));
    if (!plan.results) return -1;

    /* Threads live for one call, so a fork finds none. If one can't start, the rest do more. */
    pthread_t helpers[MAX_THREADS];
    int64_t wanted = least(least(threads, MAX_THREADS), tensor->count / THREAD_MINIMUM) - 1;
    int started = 0;
    while (started < wanted && !pthread_create(&helpers[started], NULL, work, &plan)) started++;
    work(&plan);
    while (started) pthread_join(helpers[--started], NULL);

    int complete = plan.next_task >= plan.tasks;
    if (plan.tasks > 1) {
        clear(totals, tensor->kind);
        for (int64_t task = 0; complete && task < plan.tasks; task++)
            add_totals(totals, &plan.results[task]);
        free(plan.results);
    }
    return complete ? 0 : -1;
}
