/* The products of PowerSGD, on aligned float32 arrays. low_rank.py has the contracts.
 *
 * `matrix` is rows x columns, `left` is rank x rows and `right` is rank x columns.
 */

/* The factors' rows are taken four at a time, so that each load of the matrix serves four products. */
enum { GROUP = 4 };
#define FOR_EACH_GROUP(first, call)                                              \
    for (size_t first = 0; first < rank; first += GROUP) switch (rank - first) { \
            case 1: call(1); break;                                              \
            case 2: call(2); break;                                              \
            case 3: call(3); break;                                              \
            default: call(GROUP);                                                \
        }

INLINE void dot_row(const float *row, float *left, const float *right, size_t rows, size_t columns,
                    size_t group) {
    floats even[GROUP] = {{0}}, odd[GROUP] = {{0}};
    size_t whole = columns - columns % (2 * LANES);
    for (size_t j = 0; j < whole; j += 2 * LANES)
        for (size_t k = 0; k < group; k++) {
            even[k] += read_floats(row + j) * read_floats(right + k * columns + j);
            odd[k] += read_floats(row + j + LANES) * read_floats(right + k * columns + j + LANES);
        }
    for (size_t k = 0; k < group; k++) {
        floats both = even[k] + odd[k];
        float total = 0;
        for (size_t lane = 0; lane < LANES; lane++) total += both[lane];
        for (size_t j = whole; j < columns; j++) total += row[j] * right[k * columns + j];
        left[k * rows] = total;
    }
}

static void find_left(LOW_RANK_PARAMETERS) {
#define CALL(group) \
    dot_row(matrix + i * columns, left + k * rows + i, right + k * columns, rows, columns, group)
    for (size_t i = 0; i < rows; i++) FOR_EACH_GROUP(k, CALL)
#undef CALL
}

/* total (+ or -)= the sum of weights[k * step] * vectors[k], with k in order. `fresh` starts from zero
 * instead. */
INLINE void combine(float *restrict total, int fresh, float sign, const float *restrict weights, size_t step,
                    const float *restrict vectors, size_t columns, size_t group) {
    for (size_t j = 0; j < columns; j++) {
        float value = fresh ? 0 : total[j];
        for (size_t k = 0; k < group; k++) value += (sign * weights[k * step]) * vectors[k * columns + j];
        total[j] = value == value ? value : NAN;
    }
}

static void find_right(LOW_RANK_PARAMETERS) {
    memset(right, 0, rank * columns * sizeof *right);
    for (size_t i = 0; i < rows; i += GROUP)
        for (size_t k = 0; k < rank; k++) {
            const float *weights = left + k * rows + i, *band = matrix + i * columns;
            if (rows - i >= GROUP)
                combine(right + k * columns, 0, 1, weights, 1, band, columns, GROUP);
            else
                for (size_t last = 0; last < rows - i; last++)
                    combine(right + k * columns, 0, 1, weights + last, 1, band + last * columns, columns, 1);
        }
}

static void expand(LOW_RANK_PARAMETERS) {
#define CALL(group) \
    combine(matrix + i * columns, k == 0, 1, left + k * rows + i, rows, right + k * columns, columns, group)
    for (size_t i = 0; i < rows; i++) FOR_EACH_GROUP(k, CALL)
#undef CALL
}

static void subtract(LOW_RANK_PARAMETERS) {
#define CALL(group) \
    combine(matrix + i * columns, 0, -1, left + k * rows + i, rows, right + k * columns, columns, group)
    for (size_t i = 0; i < rows; i++) FOR_EACH_GROUP(k, CALL)
#undef CALL
}

/* Eight running sums, whatever the vector width, so that every processor adds in the same order. */
static double ordered_dot(const float *x, const float *y, size_t length) {
    double sums[8] = {0}, total = 0;
    size_t whole = length - length % 8;
    for (size_t i = 0; i < whole; i += 8)
        for (size_t lane = 0; lane < 8; lane++) sums[lane] += (double)x[i + lane] * y[i + lane];
    for (size_t i = whole; i < length; i++) sums[i - whole] += (double)x[i] * y[i];
    for (size_t lane = 0; lane < 8; lane++) total += sums[lane];
    return total;
}

static void orthonormalize(LOW_RANK_PARAMETERS) {
    for (size_t k = 0; k < rank; k++) {
        float *row = left + k * rows;
        double before = ordered_dot(row, row, rows);
        for (size_t turn = 0; turn < 2 * k; turn++) {
            const float *earlier = left + turn % k * rows;
            double overlap = ordered_dot(row, earlier, rows);
            for (size_t i = 0; i < rows; i++) row[i] = (float)(row[i] - overlap * earlier[i]);
        }
        double after = ordered_dot(row, row, rows);
        double factor = !isfinite(after) ? NAN : after > before * 1e-12 ? 1 / sqrt(after) : 0;
        for (size_t i = 0; i < rows; i++) row[i] = factor == factor ? (float)(row[i] * factor) : NAN;
    }
}
