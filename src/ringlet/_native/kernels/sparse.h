/* The largest values of one tile, at four bits each, with Elias-Fano indices. sparse.py describes the form.
 */

INLINE void put_bit(uint8_t *bits, size_t at, size_t bit) { bits[at / 8] |= (uint8_t)(bit << (at % 8)); }
INLINE size_t get_bit(const uint8_t *bits, size_t at) { return bits[at / 8] >> (at % 8) & 1; }

static void select_sparse_float32(KERNEL_PARAMETERS) {
    if (count == 0) return;
    uint64_t marks[TILE / 64];
    float values[TILE];
    mark_candidates(aux, TILE, count, marks);
    keep_largest(aux, TILE, count, marks);

    uint8_t *bits = out + int4_bytes(count);
    size_t low = low_bits(count), n = 0;
    memset(bits, 0, sparse_bytes(count) - int4_bytes(count));
    FOR_EACH_MARK (i, marks, TILE) {
        for (size_t bit = 0; bit < low; bit++) put_bit(bits, n * low + bit, i >> bit & 1);
        put_bit(bits, count * low + (i >> low) + n, 1);
        memcpy(&values[n++], aux + i * 4, 4);
    }
    pack_int4_float32(out, (const uint8_t *)values, NULL, (uint8_t *)values, count, no_coefficients);
    n = 0;
    FOR_EACH_MARK (i, marks, TILE) memcpy(aux + i * 4, &values[n++], 4);
}

/* Whatever a peer sent, no index points outside the tile, and no more than `count` are read. */
static void scatter_sparse_float32(KERNEL_PARAMETERS) {
    if (count == 0) return;
    float values[TILE];
    uint8_t special = 0;
    unpack_int4_float32((uint8_t *)values, a, NULL, &special, count, no_coefficients);

    const uint8_t *bits = a + int4_bytes(count);
    size_t low = low_bits(count), n = 0;
    for (size_t at = 0; at < count + (TILE >> low) && n < count; at++) {
        if (!get_bit(bits, count * low + at)) continue;
        size_t index = (at - n) << low;
        for (size_t bit = 0; bit < low; bit++) index |= get_bit(bits, n * low + bit) << bit;
        add_entry(out + index % TILE * 4, values[n++], aux);
    }
}
