# mypy: ignore-errors
"""The fingerprint in Triton. Only this module imports it, and annotations here are Triton's.

`scan` reads a tensor once, and each of its programs writes a record of its own. `gather` later
adds up the records of many tensors. Programs share nothing: there is no atomic operation and no
memory to clear, and every sum has a fixed order.

All blocks have one dimension and an element for each thread, so no Triton version has a layout
to choose. Nothing is specialised on sizes or alignment, so a dtype is compiled once.
"""

import triton
import triton.language as tl

from trainprobe.capture.device import fused_layout as layout
from trainprobe.numerics import fingerprint, plain_scan

# A kernel may read no global that is not a constexpr.
GOLDEN = tl.constexpr(plain_scan.GOLDEN)
MIX_FIRST, MIX_SECOND = tl.constexpr(plain_scan.MIX_FIRST), tl.constexpr(plain_scan.MIX_SECOND)
NAN_WORD = tl.constexpr(plain_scan.NAN_WORD)
DOUBLE_TAG, INTEGER_TAG = tl.constexpr(plain_scan.DOUBLE_TAG), tl.constexpr(plain_scan.INTEGER_TAG)
FILL_BELOW = tl.constexpr(fingerprint.FILL_BELOW)
HALF_FILL_LOW = tl.constexpr(fingerprint.HALF_FILL_LOW)
HALF_FILL_HIGH = tl.constexpr(fingerprint.HALF_FILL_HIGH)
BAND_EDGE, BAND_EXPONENT = tl.constexpr(layout.BAND_EDGE), tl.constexpr(layout.BAND_EXPONENT)
SUM, SQUARES, BODY_SQUARES = map(tl.constexpr, (layout.SUM, layout.SQUARES, layout.BODY_SQUARES))
HASH, MASK_HASH, COUNT = map(tl.constexpr, (layout.HASH, layout.MASK_HASH, layout.COUNT))
NONZERO, NAN, MASKED = map(tl.constexpr, (layout.NONZERO, layout.NAN, layout.MASKED))
POSINF, NEGINF = tl.constexpr(layout.POSINF), tl.constexpr(layout.NEGINF)
NOT_LOW, HIGH = tl.constexpr(layout.NOT_LOW), tl.constexpr(layout.HIGH)
FIRST, PARTS, WIDTH = map(tl.constexpr, (layout.FIRST, layout.PARTS, layout.WIDTH))
INFINITY, INT64_MAX = tl.constexpr(float("inf")), tl.constexpr(2**63 - 1)

# What `scan` is compiled for. Dtypes of one byte are all read as uint8, through a table of values.
_TYPES = "uint8 bfloat16 float16 float32 float64 int16 uint16 int32 uint32 int64 uint64"
ELEMENTS = {name: getattr(tl, name) for name in _TYPES.split()}
# Spelled out, because Triton's defaults change.
OPTIONS = {"num_warps": layout.THREADS // 32, "enable_fp_fusion": True}


def _unspecialised(function):
    arguments = function.__annotations__.items()
    return triton.jit(do_not_specialize=[n for n, t in arguments if t is not tl.constexpr])(
        function
    )


@triton.jit
def _wide(argument):
    # Not a cast: the interpreter ignores annotations, and holds some int64 in 32 bits.
    return tl.full((), 0, tl.int64) + argument


@triton.jit
def _scramble(n):
    z = n.to(tl.uint64) * GOLDEN
    z = (z ^ (z >> 30)) * MIX_FIRST
    z = (z ^ (z >> 27)) * MIX_SECOND
    return z ^ (z >> 31)


@triton.jit
def _fold(z):
    return z ^ (z >> 32)


@triton.jit
def _narrow_word(x):
    bits = x.to(tl.uint32, bitcast=True)
    size = bits & 0x7FFFFFFF
    return tl.where(size > 0x7F800000, NAN_WORD, tl.where(size == 0, size, bits)).to(tl.uint64)


@triton.jit
def _integer_word(x):
    """Of int64 or uint64."""
    bits = x.to(tl.uint64)
    size = tl.where(x < 0, 0 - bits, bits)
    # float32 holds it if no more than 24 bits lie between its highest and lowest set bits.
    exact = ((size >> 24) < (size & (0 - size))) | (size == 0)
    narrow = x.to(tl.float32).to(tl.uint32, bitcast=True).to(tl.uint64)
    return tl.where(exact, narrow, _fold(bits ^ INTEGER_TAG))


@triton.jit
def _double_word(x):
    narrow = x.to(tl.float32)
    fits = (x >= -(2.0**63)) & (x < 2.0**64)
    wrapped = tl.where(fits, tl.where(x >= 2.0**63, x - 2.0**64, x), 0.0)
    integer = wrapped.to(tl.int64)
    whole = fits & (integer.to(tl.float64) == wrapped)
    as_integer = integer.to(tl.uint64) ^ INTEGER_TAG
    wide = _fold(tl.where(whole, as_integer, x.to(tl.uint64, bitcast=True) ^ DOUBLE_TAG))
    return tl.where((narrow.to(tl.float64) == x) | (x != x), _narrow_word(narrow), wide)


@triton.jit
def _load(address, inside, table, element: tl.constexpr, itemsize: tl.constexpr):
    """As float32 if that holds the dtype, and as 64 bits otherwise. Zero outside."""
    if element == tl.bfloat16:
        # As bits: not every device has the dtype, and the interpreter's cast loses subnormals.
        bits = tl.load(address.to(tl.pointer_type(tl.uint16)), inside, 0)
        x = (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        stored = tl.load(address.to(tl.pointer_type(element)), inside, 0)
        if itemsize == 1:
            x = tl.load(table + stored.to(tl.int32), inside, 0)
        elif itemsize == 2:
            x = stored.to(tl.float32)
        elif element == tl.int32 or element == tl.uint32:
            x = stored.to(tl.int64)
        else:
            x = stored
    return x


@triton.jit
def _rank(x):
    """An int64 with the same order."""
    if x.dtype == tl.int64:
        rank = x
    elif x.dtype == tl.uint64:
        rank = x.to(tl.int64) ^ ~tl.full((), INT64_MAX, tl.int64)
    else:
        bits = x.to(tl.float64).to(tl.int64, bitcast=True)
        rank = bits ^ ((bits >> 63) & INT64_MAX)
    return rank


@_unspecialised
def scan(
    data: tl.int64, table: tl.int64, scratch: tl.int64, first: tl.int32, result: tl.int32,
    slots: tl.int32, rows: tl.int32, step: tl.int32,
    size0: tl.int32, size1: tl.int32, size2: tl.int32, run: tl.int64, offset: tl.int64,
    step0: tl.int64, step1: tl.int64, step2: tl.int64, step3: tl.int64,
    index0: tl.int64, index1: tl.int64, index2: tl.int64, index3: tl.int64,
    element: tl.constexpr, itemsize: tl.constexpr, threads: tl.constexpr,
):  # fmt: skip
    """Writes a record for each program and band, from record `first` of the scratch memory on."""
    wide_integer: tl.constexpr = (itemsize > 2) & (element != tl.float32) & (element != tl.float64)
    values = _wide(table).to(tl.pointer_type(tl.float32))
    byte_step = step.to(tl.int64) * itemsize
    program, programs, band = tl.program_id(0), tl.num_programs(0), tl.program_id(1)
    thread = tl.arange(0, threads)

    zero = tl.full((threads,), 0, tl.float64)
    total, fill_squares, body_squares = zero, zero, zero
    s0, s1, s2, s3, s4, s5, s6, s7 = zero, zero, zero, zero, zero, zero, zero, zero
    no_words = tl.full((threads,), 0, tl.uint64)
    hashed, mask_hash = no_words, no_words
    none = tl.full((threads,), 0, tl.int32)
    count, nonzero, nan, posinf, neginf, masked = none, none, none, none, none, none
    if wide_integer:
        low = tl.full((threads,), INT64_MAX, tl.int64)
        high = ~low
    else:
        low = tl.full((threads,), INFINITY, tl.float64 if element == tl.float64 else tl.float32)
        high = -low

    # Narrow floats take two sweeps. The first is half the work, and leaves out what may be a NaN,
    # an infinity or a fill. The second takes just those, if the program has met any.
    sweeps: tl.constexpr = 1 if wide_integer | (element == tl.float64) else 2
    left_out, last = none != 0, slots
    for sweep in tl.static_range(sweeps):
        turn = program * (threads // 8)
        while turn < last:
            slot = turn + (thread >> 3)
            row, start, base = slot.to(tl.int64), none.to(tl.int64), none.to(tl.int64)
            if rows < slots:  # there are several runs
                # Unsigned division is the cheaper one.
                rest = slot.to(tl.uint32)
                at0, rest = (rest % size0.to(tl.uint32)).to(tl.int64), rest // size0.to(tl.uint32)
                row, rest = (rest % rows.to(tl.uint32)).to(tl.int64), rest // rows.to(tl.uint32)
                at1, rest = (rest % size1.to(tl.uint32)).to(tl.int64), rest // size1.to(tl.uint32)
                at2, rest = (rest % size2.to(tl.uint32)).to(tl.int64), rest // size2.to(tl.uint32)
                at3 = rest.to(tl.int64)
                start = at0 * index0 + at1 * index1 + at2 * index2 + at3 * index3
                base = at0 * step0 + at1 * step1 + at2 * step2 + at3 * step3
            start += offset
            # Where in its run the row begins. That may be before the run does.
            along = row * 64 - (start & 63)
            begin = tl.maximum(-along, 0).to(tl.int32)
            end = tl.where(slot < slots, tl.minimum(-along + run, 64), 0).to(tl.int32)
            address = base * itemsize + along * byte_step + data

            signs = _scramble((start >> 6) + row)
            more = _fold(signs) * GOLDEN
            # Each thread reads whichever elements fall in its own eight buckets.
            shuffle = ((more >> 26).to(tl.int32) & 63) ^ (thread & 7)
            signs = signs >> (thread & 7).to(tl.uint64)
            words, fill_words = no_words, no_words
            for i in tl.static_range(8):
                lane = shuffle ^ (8 * i)
                inside = (lane >= begin) & (lane < end)
                at = address + lane.to(tl.int64) * byte_step
                x = _load(at, inside, values, element, itemsize)
                key = _scramble(~((thread & 7) + 8 * i).to(tl.int64)) | 1
                if element == tl.float64:
                    power = ((x.to(tl.int64, bitcast=True) >> 52) & 0x7FF) - 1023
                    own = (power >= -BAND_EDGE).to(tl.int32) + (power >= BAND_EDGE).to(tl.int32)
                    inside = inside & (own == band)
                    x = tl.where(inside, x, 0.0)
                    count += inside.to(tl.int32)
                if wide_integer:
                    word = _integer_word(x)
                    low = tl.where(inside, tl.minimum(low, _rank(x)), low)
                    high = tl.where(inside, tl.maximum(high, _rank(x)), high)
                    body = x.to(tl.float64)
                    summed = body
                elif sweep < sweeps - 1:
                    ordinary = tl.abs(x) < -HALF_FILL_HIGH
                    left_out = left_out | (ordinary == 0)  # Triton 3.2's interpreter lacks ~
                    low = tl.where(inside & ordinary, tl.minimum(low, x), low)
                    high = tl.where(inside & ordinary, tl.maximum(high, x), high)
                    x = tl.where(ordinary & (x != 0), x, 0.0)
                    word = x.to(tl.uint32, bitcast=True).to(tl.uint64)
                    body = x.to(tl.float64)
                    summed = body
                else:
                    if element == tl.float64:
                        word = _double_word(x)
                    else:
                        inside = (tl.abs(x) < -HALF_FILL_HIGH) == 0
                        x = tl.where(inside, x, 0.0)
                        word = _narrow_word(x)
                    finite = inside & (tl.abs(x) < INFINITY)
                    fill = (x <= FILL_BELOW) | ((x >= HALF_FILL_LOW) & (x <= HALF_FILL_HIGH))
                    nan += (x != x).to(tl.int32)
                    posinf += (x == INFINITY).to(tl.int32)
                    neginf += (x == -INFINITY).to(tl.int32)
                    masked += fill.to(tl.int32)
                    fill_words += tl.where(fill, key, 0)
                    low = tl.where(finite, tl.minimum(low, x), low)
                    high = tl.where(finite, tl.maximum(high, x), high)
                    # Squares of any float32 fit float64, so only float64 needs a scale.
                    summed = tl.where(finite, x, 0.0).to(tl.float64)
                    if element == tl.float64:
                        biased = (1023 + (1 - band) * BAND_EXPONENT).to(tl.int64)
                        summed *= (biased << 52).to(tl.float64, bitcast=True)
                    body = tl.where(fill, 0.0, summed)
                    fills = tl.where(fill, summed, 0.0)
                    fill_squares += fills * fills
                nonzero += (x != 0).to(tl.int32)
                words += word * key
                total += summed
                body_squares += body * body
                sign = (signs >> (8 * i)) << 63
                signed = (body.to(tl.uint64, bitcast=True) ^ sign).to(tl.float64, bitcast=True)
                # Triton 3.2 has no lists. After eight turns, each bucket is back in its place.
                s0, s1, s2, s3, s4, s5, s6, s7 = s1, s2, s3, s4, s5, s6, s7, s0 + signed
            if (sweep == 0) & (element != tl.float64):
                count += tl.where((thread & 7) == 0, tl.maximum(end - begin, 0), 0)
            weight = (more >> 32) | 1
            hashed += words * weight
            mask_hash += fill_words * weight
            turn += programs * (threads // 8)
        if sweep < sweeps - 1:
            last = tl.max(left_out.to(tl.int32), 0) * slots

    records = _wide(scratch).to(tl.pointer_type(tl.int64))
    record = records + (first + band * programs + program) * WIDTH
    for i in tl.static_range(8):
        buckets = tl.sum(tl.reshape(s0, (threads // 8, 8)), 0)
        tl.store(record + 8 * i + tl.arange(0, 8), buckets.to(tl.int64, bitcast=True))
        s0, s1, s2, s3, s4, s5, s6 = s1, s2, s3, s4, s5, s6, s7
    tl.store(record + SUM, tl.sum(total, 0).to(tl.int64, bitcast=True))
    tl.store(record + SQUARES, tl.sum(body_squares + fill_squares, 0).to(tl.int64, bitcast=True))
    tl.store(record + BODY_SQUARES, tl.sum(body_squares, 0).to(tl.int64, bitcast=True))
    tl.store(record + HASH, tl.sum(hashed.to(tl.int64), 0))
    tl.store(record + MASK_HASH, tl.sum(mask_hash.to(tl.int64), 0))
    tl.store(record + COUNT, tl.sum(count.to(tl.int64), 0))
    tl.store(record + NONZERO, tl.sum(nonzero.to(tl.int64), 0))
    tl.store(record + NAN, tl.sum(nan.to(tl.int64), 0))
    tl.store(record + POSINF, tl.sum(posinf.to(tl.int64), 0))
    tl.store(record + NEGINF, tl.sum(neginf.to(tl.int64), 0))
    tl.store(record + MASKED, tl.sum(masked.to(tl.int64), 0))
    tl.store(record + NOT_LOW, tl.max(~_rank(low), 0))
    tl.store(record + HIGH, tl.max(_rank(high), 0))
    if program == 0:
        note = records + (result + band) * WIDTH
        tl.store(note + FIRST, (first + band * programs).to(tl.int64))
        tl.store(note + PARTS, programs.to(tl.int64))


@_unspecialised
def gather(scratch: tl.int64, out: tl.int64):
    """Program n adds up the records of result n, a thread for each word."""
    records = _wide(scratch).to(tl.pointer_type(tl.int64))
    result = tl.program_id(0)
    part = tl.load(records + result * WIDTH + FIRST)
    end = part + tl.load(records + result * WIDTH + PARTS)
    column = tl.arange(0, 128)
    floats = tl.full((128,), 0, tl.float64)
    integers = tl.full((128,), 0, tl.int64)
    highest = ~tl.full((128,), INT64_MAX, tl.int64)
    while part < end:
        # Unrolled, so that the loads wait for memory together.
        for i in tl.static_range(16):
            present = column < tl.where(part + i < end, HIGH + 1, 0)
            word = tl.load(records + (part + i) * WIDTH + column, present, 0)
            floats += word.to(tl.float64, bitcast=True)
            integers += word
            highest = tl.where(present, tl.maximum(highest, word), highest)
        part += 16
    sums = tl.where(column < HASH, floats.to(tl.int64, bitcast=True), integers)
    table = _wide(out).to(tl.pointer_type(tl.int64))
    words = tl.where(column < NOT_LOW, sums, highest)
    tl.store(table + result * WIDTH + column, words, column < WIDTH)


IS_INTERPRETED = not isinstance(scan, triton.JITFunction)


def active_driver():
    return triton.runtime.driver.active
