/* The Python binding, and the byte layout that fingerprint.py reads. */
#include <Python.h>

#include "_kernel.h"
#include "_kernel_rows.h"

enum {
    HAS_NONFINITE = 1, HAS_MASK = 2, SIGNED = 4, UNSIGNED = 8,
    MAX_BYTES = 52 + 4 * BUCKETS + 48,
    /* Below this many elements, winning the GIL back can take longer than the scan. */
    RELEASE_GIL = 1 << 18,
};

/* Of counts and of bytes. It leaves room for all that the walk multiplies them by. */
#define MAX_EXTENT ((int64_t)1 << 55)

/* The host may have asked to flush subnormals, round otherwise or trap. The kernel runs in the
 * default mode and leaves the mode and the exception flags as it found them. */
#ifdef __x86_64__
#include <cpuid.h>
#include <xmmintrin.h>
typedef unsigned FloatMode;
static void enter_default_mode(FloatMode *saved) {
    enum { DEFAULT_MODE = 0x1F80, FLAGS = 0x3F };
    *saved = _mm_getcsr();
    if ((*saved & ~FLAGS) != DEFAULT_MODE) _mm_setcsr(DEFAULT_MODE);
}
static void restore_mode(const FloatMode *saved) {
    if (_mm_getcsr() != *saved) _mm_setcsr(*saved);
}
#else
#include <fenv.h>
typedef fenv_t FloatMode;
static void enter_default_mode(FloatMode *saved) { fegetenv(saved), fesetenv(FE_DFL_ENV); }
static void restore_mode(const FloatMode *saved) { fesetenv(saved); }
#endif

static const Variant *variants[3], *chosen;
static int variant_count;
static uint64_t bucket_keys[2][BUCKETS / 2];

static uint64_t finish_hash(uint64_t words[2][BUCKETS / 2]) {
    uint64_t hash = 0;
    for (int parity = 0; parity < 2; parity++)
        for (int i = 0; i < BUCKETS / 2; i++) hash += words[parity][i] * bucket_keys[parity][i];
    return hash;
}

static double lane_sum(const double *lanes) {
    double a = 0, b = 0;
    for (int i = 0; i < MAX_LANES; i += 2) a += lanes[i], b += lanes[i + 1];
    return a + b;
}

static double scaled(double x, int exponent) { return exponent ? ldexp(x, exponent) : x; }
static double norm_of(const Moments *m) { return scaled(sqrt(lane_sum(m->squares)), m->exponent); }
static double mean_of(const Moments *m, double count) {
    return scaled(lane_sum(m->sum) / count, m->exponent);
}

/* Rounds the sketch to float32 and returns the power of two that it was divided by. */
static int round_sketch(const Totals *t, int length, float *out) {
    double peak = 0;
    for (int b = 0; b < length; b++) peak = fabs(t->sketch[b]) > peak ? fabs(t->sketch[b]) : peak;
    int exponent = 0;
    frexp(peak, &exponent);
    exponent = peak ? exponent + t->body.exponent : 0;
    if (abs(exponent) <= 100) exponent = 0; /* PLAIN_EXPONENTS in fingerprint.py */
    double factor = scaled(1, t->body.exponent - exponent);
    if (isinf(factor)) /* everything cancelled but a subnormal remainder */
        for (int b = 0; b < length; b++) out[b] = ldexp(t->sketch[b], t->body.exponent - exponent);
    else
        for (int b = 0; b < length; b++) out[b] = t->sketch[b] * factor;
    return exponent;
}

#define PUT(Type, value) \
    do { Type put_ = (value); memcpy(at, &put_, sizeof put_), at += sizeof put_; } while (0)

static __attribute__((noinline)) size_t encode(Totals *t, Kind kind, uint64_t count, int length,
                                               char *out) {
    uint64_t finite = count - t->nan - t->posinf - t->neginf;
    int flags = (finite < count ? HAS_NONFINITE : 0) | (t->masked ? HAS_MASK : 0);
    if (finite && is_integer(kind))
        flags |= kind == UINT64 && t->integer_high >= 0 ? UNSIGNED : SIGNED;
    int64_t integer_low = 0, integer_high = 0;
    if (is_integer(kind) && is_wide(kind)) {
        int64_t flip = kind == UINT64 ? INT64_MIN : 0;
        integer_low = t->integer_low ^ flip, integer_high = t->integer_high ^ flip;
        t->low = flip ? (double)(uint64_t)integer_low : (double)integer_low;
        t->high = flip ? (double)(uint64_t)integer_high : (double)integer_high;
    } else if (flags & SIGNED) {
        integer_low = t->low, integer_high = t->high;
    }
    double body_norm = norm_of(&t->body), norm = body_norm, mean = mean_of(&t->body, finite);
    if (t->masked) norm = hypot(norm, norm_of(&t->fills)), mean += mean_of(&t->fills, finite);
    /* Rounding must not push the mean of equal values outside their range. */
    mean = mean < t->low ? t->low : mean > t->high ? t->high : mean;
    float sketch[BUCKETS];
    int exponent = round_sketch(t, length, sketch);

    char *at = out;
    PUT(uint64_t, finish_hash(t->words));
    PUT(uint8_t, flags);
    PUT(uint8_t, length);
    PUT(int16_t, exponent);
    if (flags & (SIGNED | UNSIGNED)) {
        PUT(int64_t, integer_low);
        PUT(int64_t, integer_high);
    } else {
        PUT(double, finite ? t->low + 0.0 : NAN);
        PUT(double, finite ? t->high + 0.0 : NAN);
    }
    PUT(double, finite ? mean : NAN);
    PUT(double, norm);
    PUT(uint64_t, t->zeros);
    memcpy(at, sketch, length * sizeof(float)), at += length * sizeof(float);
    if (flags & HAS_NONFINITE) {
        PUT(uint64_t, t->nan);
        PUT(uint64_t, t->posinf);
        PUT(uint64_t, t->neginf);
    }
    if (flags & HAS_MASK) {
        PUT(uint64_t, t->masked);
        PUT(uint64_t, finish_hash(t->fill_words));
        PUT(double, body_norm);
    }
    return at - out;
}

static int fail(const char *message) {
    if (!PyErr_Occurred()) PyErr_SetString(PyExc_ValueError, message);
    return -1;
}

static int read_kind(PyObject *kind, Tensor *t) {
    if (PyBytes_Check(kind)) {
        t->kind = TABLE, t->table = (const float *)PyBytes_AsString(kind);
        return PyBytes_Size(kind) == 256 * sizeof(float) ? 0 : fail("a table has 256 values");
    }
    long code = PyLong_AsLong(kind);
    t->kind = (Kind)code, t->table = NULL;
    return code >= 0 && code < KIND_COUNT && code != TABLE ? 0 : fail("unknown element kind");
}

/* How far a tensor reaches on each side of its first element, in bytes. */
typedef struct {
    int64_t before, after;
} Reach;

static int read_dims(PyObject *shape, PyObject *strides, Tensor *t, Reach *reach) {
    if (!PyTuple_Check(shape) || !PyTuple_Check(strides))
        return fail("the shape and the strides must be tuples");
    Py_ssize_t rank = PyTuple_Size(shape);
    if (rank >= MAX_DIMS || PyTuple_Size(strides) != rank)
        return fail("the tensor has too many dimensions, or not one stride for each");
    t->rank = (int)rank, t->count = 1, *reach = (Reach){0, 0};
    int bad = 0, empty = 0;
    for (int d = 0; d < rank; d++) {
        Dim *dim = &t->dims[d];
        dim->size = PyLong_AsLongLong(PyTuple_GetItem(shape, rank - 1 - d));
        dim->index_stride = t->count;
        int64_t stride = PyLong_AsLongLong(PyTuple_GetItem(strides, rank - 1 - d)), span;
        if (dim->size < 0) return fail("a size is negative");
        if (dim->size == 1) stride = 0;
        empty |= dim->size == 0;
        int64_t *side = stride < 0 ? &reach->before : &reach->after;
        bad |= __builtin_mul_overflow(stride, item_size(t->kind), &dim->stride);
        int64_t steps = stride < 0 ? 1 - dim->size : dim->size - 1;
        bad |= __builtin_mul_overflow(dim->stride, steps, &span);
        bad |= __builtin_add_overflow(*side, span, side);
        bad |= __builtin_mul_overflow(t->count, dim->size, &t->count);
    }
    bad |= t->count > MAX_EXTENT || reach->before > MAX_EXTENT || reach->after > MAX_EXTENT;
    return (bad && !empty) || PyErr_Occurred() ? fail("the tensor's extent overflows") : 0;
}

static int read_placement(PyObject *placement, Tensor *t, uint64_t *global_count) {
    PyObject *strides;
    unsigned long long offset, count;
    if (!PyTuple_Check(placement)) return fail("the placement must be a tuple");
    if (!PyArg_ParseTuple(placement, "KO!K", &offset, &PyTuple_Type, &strides, &count)) return -1;
    if (PyTuple_Size(strides) != t->rank) return fail("not one index stride for each dimension");
    for (int d = 0; d < t->rank; d++)
        t->dims[d].index_stride = PyLong_AsLongLong(PyTuple_GetItem(strides, t->rank - 1 - d));
    t->offset = offset, *global_count = count;
    return PyErr_Occurred() ? -1 : 0;
}

static int check_storage(const Tensor *t, Reach reach, int64_t start, int64_t bytes) {
    if (PyErr_Occurred()) return -1;
    if (t->count == 0) return 0;
    int64_t size = item_size(t->kind);
    if (start < 0 || start > MAX_EXTENT) return fail("the storage offset is out of range");
    start *= size;
    if (!t->data || (uintptr_t)t->data == (uintptr_t)start)
        return fail("the tensor has no memory behind it");
    if (bytes >= 0 && (reach.before > start || start + reach.after + size > bytes))
        return fail("the tensor's storage is smaller than its shape needs: "
                    "it was freed or resized");
    return 0;
}

/* Returns the fingerprint's length, or 0 when out of memory. It needs no Python. */
static size_t fingerprint(Tensor *t, uint64_t global_count, int threads, char *out) {
    Totals totals ALIGNED;
    size_t size = 0;
    int length = global_count < BUCKETS ? global_count : BUCKETS;
    FloatMode mode;
    enter_default_mode(&mode);
    if (walk(t, threads, &totals) == 0) size = encode(&totals, t->kind, t->count, length, out);
    restore_mode(&mode);
    return size;
}

/* For the native recorder, which has checked that the elements lie inside their storage. */
static size_t scan_strided(const void *data, int kind, int rank, const int64_t *shape,
                           const int64_t *strides, int threads, char *out) {
    if (rank >= MAX_DIMS) return 0;
    Tensor t;
    t.variant = chosen, t.data = data, t.kind = (Kind)kind, t.table = NULL;
    t.count = 1, t.offset = 0, t.rank = rank;
    for (int d = 0; d < rank; d++) {
        int64_t size = shape[rank - 1 - d], stride = size > 1 ? strides[rank - 1 - d] : 0;
        t.dims[d] = (Dim){size, stride * item_size(t.kind), t.count};
        if (__builtin_mul_overflow(t.count, size, &t.count) || t.count > MAX_EXTENT) return 0;
    }
    return fingerprint(&t, t.count, threads, out);
}

static PyObject *scan(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    (void)module;
    if (count != 8) return PyErr_Format(PyExc_TypeError, "scan takes 8 arguments");
    Tensor t;
    Reach reach;
    t.variant = chosen, t.offset = 0, t.data = PyLong_AsVoidPtr(args[0]);
    if (read_kind(args[1], &t) || read_dims(args[2], args[3], &t, &reach)) return NULL;
    if (check_storage(&t, reach, PyLong_AsLongLong(args[4]), PyLong_AsLongLong(args[5])))
        return NULL;
    uint64_t global_count = t.count;
    if (args[7] != Py_None && read_placement(args[7], &t, &global_count)) return NULL;

    long threads = 1;
    PyThreadState *released = NULL;
    if (t.count >= RELEASE_GIL) {
        PyObject *answer = PyObject_CallNoArgs(args[6]);
        if (!answer) return NULL;
        threads = PyLong_AsLong(answer);
        Py_DECREF(answer);
        if (PyErr_Occurred()) return NULL;
        released = PyEval_SaveThread();
    }
    char out[MAX_BYTES];
    size_t size = fingerprint(&t, global_count, threads < 1 ? 1 : least(threads, INT_MAX), out);
    if (released) PyEval_RestoreThread(released);
    return size ? PyBytes_FromStringAndSize(out, size) : PyErr_NoMemory();
}

static PyObject *list_variants(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    PyObject *names = PyTuple_New(variant_count);
    for (int i = 0; names && i < variant_count; i++) {
        PyObject *name = PyUnicode_FromString(variants[i]->name);
        if (!name || PyTuple_SetItem(names, i, name)) Py_CLEAR(names);
    }
    return names;
}

static PyObject *use(PyObject *module, PyObject *name) {
    (void)module;
    for (int i = 0; PyUnicode_Check(name) && i < variant_count; i++)
        if (PyUnicode_CompareWithASCIIString(name, variants[i]->name) == 0) {
            chosen = variants[i];
            Py_RETURN_NONE;
        }
    return PyErr_Format(PyExc_ValueError, "this processor has no kernel named %R", name);
}

static PyObject *scan_address(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    return PyLong_FromSize_t((size_t)scan_strided);
}

static void find_variants(void) {
    variant_count = 0;
#ifdef __x86_64__
    unsigned a, b, c, d;
    int f16c = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
    int avx2 = f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl"))
        variants[variant_count++] = &avx512_variant;
    if (avx2) variants[variant_count++] = &avx2_variant;
#endif
    variants[variant_count++] = &portable_variant;
    chosen = variants[0];
}

static PyMethodDef methods[] = {
    {"scan", (PyCFunction)(void (*)(void))scan, METH_FASTCALL, "Fingerprints strided memory."},
    {"sketch_rows", (PyCFunction)(void (*)(void))sketch_rows, METH_FASTCALL, "Sketches each row."},
    {"scan_address", scan_address, METH_NOARGS, "Of the function that native code may call."},
    {"variants", list_variants, METH_NOARGS, "The kernels this processor runs, fastest first."},
    {"use", use, METH_O, "Chooses a kernel by name."},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_kernel", .m_methods = methods};

PyMODINIT_FUNC PyInit__kernel(void) {
    find_variants();
    for (int b = 0; b < BUCKETS; b++) bucket_keys[b % 2][b / 2] = scramble(~(uint64_t)b) | 1;
    return PyModule_Create(&definition);
}
