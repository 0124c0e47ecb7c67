/* Sketches the rows of a contiguous matrix. rows.py has the definition. */
#pragma once

enum { ROW_SKETCH = 16 };

static inline float row_element(const char *row, int64_t index, int is_short) {
    uint32_t bits;
    if (is_short) bits = (uint32_t)((const uint16_t *)row)[index] << 16;
    else memcpy(&bits, row + 4 * index, 4);
    float value;
    memcpy(&value, &bits, 4);
    return value <= -0x1p29f ? 0.0f : value; /* MASKED */
}

static inline __attribute__((always_inline)) void sketch_row(
    const char *row, const float *signs, int64_t width, int is_short, float *out) {
    float sums[ROW_SKETCH] = {0};
    int64_t start = 0;
    for (; start + ROW_SKETCH <= width; start += ROW_SKETCH)
        for (int j = 0; j < ROW_SKETCH; j++)
            sums[j] += row_element(row, start + j, is_short) * signs[start + j];
    for (int j = 0; start + j < width; j++)
        sums[j] += row_element(row, start + j, is_short) * signs[start + j];
    memcpy(out, sums, sizeof sums);
}

/* The caller vouches for the memory: address, is_bfloat16, rows, signs, kept. */
static PyObject *sketch_rows(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    (void)module;
    if (count != 5) return PyErr_Format(PyExc_TypeError, "sketch_rows takes 5 arguments");
    const char *data = PyLong_AsVoidPtr(args[0]), *kept = NULL;
    int is_short = args[1] == Py_True;
    int64_t rows = PyLong_AsLongLong(args[2]), width = PyBytes_Size(args[3]) / 4, wanted = rows;
    const float *signs = (const float *)PyBytes_AsString(args[3]);
    if (args[4] != Py_None) kept = PyBytes_AsString(args[4]), wanted = PyBytes_Size(args[4]) / 4;
    if (PyErr_Occurred()) return NULL;
    PyObject *result = PyBytes_FromStringAndSize(NULL, wanted * ROW_SKETCH * 4);
    float *out = result ? (float *)PyBytes_AsString(result) : NULL;
    for (int64_t i = 0; result && i < wanted; i++, out += ROW_SKETCH) {
        int32_t chosen = 0;
        if (kept) memcpy(&chosen, kept + 4 * i, 4);
        if (kept && (chosen < 0 || chosen >= rows)) {
            Py_DECREF(result);
            return PyErr_Format(PyExc_ValueError, "there is no row %d", (int)chosen);
        }
        const char *row = data + (kept ? chosen : i) * width * (is_short ? 2 : 4);
        /* Constant arguments let each loop vectorise. */
        if (is_short) sketch_row(row, signs, width, 1, out);
        else sketch_row(row, signs, width, 0, out);
    }
    return result;
}
