# cython: language_level=3, boundscheck=False, wraparound=False, initializedcheck=False
"""Row sums of squares. `keras_pmd._ext.sum_of_squares` validates the arguments."""

from cython cimport floating

cdef extern from *:
    """
    /* The loader selects the widest instruction set that the CPU supports, for portability. */
    #if defined(__x86_64__) && defined(__GLIBC__) && defined(__GNUC__) && !defined(__clang__)
    #define VECTORISED __attribute__((target_clones("avx512f", "avx2", "default")))
    #else
    #define VECTORISED
    #endif
    """
    ctypedef void vectorised_void "VECTORISED void"

cdef enum:
    LANES = 16  # independent accumulators, so the loop vectorizes without reordering additions
    BLOCK = 4096  # values summed before adding to the double total; bounds float32 rounding error


cdef vectorised_void _sum_rows(
    const floating *first, Py_ssize_t rows, Py_ssize_t width, double *out
) noexcept nogil:
    cdef floating lanes[LANES]
    cdef const floating *values
    cdef const floating *end
    cdef Py_ssize_t turn, row, lane, chunk, chunks
    cdef double total
    for turn in range(rows):
        # Alternate between the halves of the rows: one core reads two memory streams faster.
        row = (turn >> 1) + (turn & 1) * ((rows + 1) >> 1)
        values = first + row * width
        end = values + width
        total = 0
        while end - values >= LANES:
            chunks = min(end - values, BLOCK) // LANES
            for lane in range(LANES):
                lanes[lane] = 0
            for chunk in range(chunks):
                for lane in range(LANES):
                    lanes[lane] += values[lane] * values[lane]
                values += LANES
            for lane in range(LANES // 2):  # pairwise reduction, which also vectorizes
                lanes[lane] += lanes[lane + LANES // 2]
            for lane in range(LANES // 4):
                lanes[lane] += lanes[lane + LANES // 4]
            total += (lanes[0] + lanes[1]) + (lanes[2] + lanes[3])
        while values < end:
            total += <double>values[0] * values[0]
            values += 1
        out[row] = total


def sum_rows(const floating[:, ::1] values, double[::1] out):
    """Write the sum of squares of each row of `values` to `out`, without the GIL."""
    with nogil:
        _sum_rows(&values[0, 0], values.shape[0], values.shape[1], &out[0])
