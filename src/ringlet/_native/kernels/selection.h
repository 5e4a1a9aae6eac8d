/* Top-k over one span of float32 values. selection.py describes the result.
 *
 * A sample suggests a floor that a few more than k values reach. One vector pass marks those in a bitmap, and
 * an exact radix selection then looks at the marked values alone. The sample affects only the speed. These
 * steps take the span's `length`, a multiple of 64 up to SPAN, as sparse.h uses them too.
 */

enum { SAMPLE_STRIDE = 61, DIGIT_BITS = 8, DIGITS = 1 << DIGIT_BITS };

INLINE uint32_t magnitude_at(const uint8_t *span, size_t index) {
    uint32_t bits;
    memcpy(&bits, span + index * 4, 4);
    return bits & 0x7FFFFFFFu;
}

#define FOR_EACH_MARK(index, marks, length)                                                              \
    for (size_t word = 0; word < (length) / 64; word++)                                                  \
        for (uint64_t rest = marks[word], index; rest && (index = word * 64 + __builtin_ctzll(rest), 1); \
             rest &= rest - 1)

static uint32_t estimate_floor(const uint8_t *span, size_t length, size_t count) {
    uint16_t histogram[1 << 12] = {0};
    uint32_t bucket = 0;
    for (size_t i = 0; i < length; i += SAMPLE_STRIDE) {
        uint32_t own = magnitude_at(span, i) >> 19;
        histogram[own]++;
        bucket = own > bucket ? own : bucket;
    }
    size_t expected = count / SAMPLE_STRIDE, wanted = expected + expected / 4 + 8;
    for (size_t seen = histogram[bucket]; bucket > 0 && seen < wanted;) seen += histogram[--bucket];
    return bucket > 0 ? bucket << 19 : 1;
}

static size_t mark_from(uint32_t floor, const uint8_t *span, size_t length, uint64_t *marks) {
    size_t marked = 0;
    for (size_t word = 0; word < length / 64; word++) {
        uint64_t bits = 0;
        for (size_t i = 0; i < 64; i += LANES) {
            ints magnitudes = (ints)(read_words(span + (word * 64 + i) * 4) & 0x7FFFFFFFu);
            bits |= (uint64_t)lane_bits(magnitudes > (int32_t)(floor - 1)) << i;
        }
        marks[word] = bits;
        marked += (size_t)__builtin_popcountll(bits);
    }
    return marked;
}

/* Marks the `count` largest magnitudes and perhaps more. Zeros, of which a span may be full, only make up the
 * number. */
static void mark_candidates(const uint8_t *span, size_t length, size_t count, uint64_t *marks) {
    uint32_t floor = estimate_floor(span, length, count);
    size_t marked = mark_from(floor, span, length, marks);
    if (marked < count && floor > 1) marked = mark_from(1, span, length, marks);
    for (size_t i = 0; marked < count; i++) {
        marked += !(marks[i / 64] >> (i % 64) & 1);
        marks[i / 64] |= (uint64_t)1 << (i % 64);
    }
}

/* Narrows `marks` to exactly `count`, one digit of the magnitude at a time. Of equals, the first are kept. */
static void keep_largest(const uint8_t *span, size_t length, size_t count, uint64_t *marks) {
    uint64_t undecided[SPAN / 64];
    memcpy(undecided, marks, length / 8);
    for (int shift = 32 - DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
        uint32_t histogram[DIGITS] = {0}, digit = DIGITS - 1;
        FOR_EACH_MARK (i, undecided, length) histogram[(magnitude_at(span, i) << 1 >> shift) % DIGITS]++;
        while (histogram[digit] < count) count -= histogram[digit--];
        FOR_EACH_MARK (i, undecided, length) {
            uint32_t own = (magnitude_at(span, i) << 1 >> shift) % DIGITS;
            marks[word] ^= (uint64_t)(own < digit) << (i % 64);
            undecided[word] ^= (uint64_t)(own != digit) << (i % 64);
        }
        if (histogram[digit] == count) return;
    }
    FOR_EACH_MARK (i, undecided, length) {
        if (count > 0)
            count--;
        else
            marks[word] ^= (uint64_t)1 << (i % 64);
    }
}

static void select_float32(KERNEL_PARAMETERS) {
    if (count == 0) return;
    uint64_t marks[SPAN / 64];
    uint8_t *indices = out + count * 4;
    mark_candidates(aux, SPAN, count, marks);
    keep_largest(aux, SPAN, count, marks);
    FOR_EACH_MARK (i, marks, SPAN) {
        uint16_t index = (uint16_t)i;
        memcpy(out, aux + i * 4, 4);
        memcpy(indices, &index, 2);
        memset(aux + i * 4, 0, 4);
        out += 4, indices += 2;
    }
}

INLINE void add_entry(uint8_t *to, float value, uint8_t *special) {
    float total;
    memcpy(&total, to, 4);
    total += value;
    if (!isfinite(total)) *special = 1;
    total = total == total ? total : NAN;
    memcpy(to, &total, 4);
}

/* No 16-bit index can point outside the span, whatever a peer sent. */
static void scatter_float32(KERNEL_PARAMETERS) {
    for (size_t i = 0; i < count; i++) {
        uint16_t index;
        float value;
        memcpy(&value, a + i * 4, 4);
        memcpy(&index, a + count * 4 + i * 2, 2);
        add_entry(out + (size_t)index * 4, value, aux);
    }
}
