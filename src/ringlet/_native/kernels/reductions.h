/* Element-wise reductions, blends and conversions. */

/* Equal lanes differ at most in the sign of zero: min takes -0 and max +0. All ones is a NaN. */
#define DEFINE_ARITHMETIC(type, bits, element)                                                        \
    INLINE type sum_##type(type x, type y, const double *c UNUSED) { return x + y; }                  \
    INLINE type prod_##type(type x, type y, const double *c UNUSED) { return x * y; }                 \
    INLINE type min_##type(type x, type y, const double *c UNUSED) {                                  \
        bits unordered = (bits)(x != x) | (bits)(y != y);                                             \
        return (type)(((bits)(x <= y) & (bits)x) | ((bits)(y <= x) & (bits)y) | unordered);           \
    }                                                                                                 \
    INLINE type max_##type(type x, type y, const double *c UNUSED) { return -min_##type(-x, -y, c); } \
    INLINE type blend_##type(type x, type y, const double *c) {                                       \
        type total = (element)c[0] * x + (element)c[1] * y;                                           \
        return c[2] == 1 ? total : total / (element)c[2];                                             \
    }

DEFINE_ARITHMETIC(floats, words, float)
DEFINE_ARITHMETIC(doubles, longs, double)

/* A bfloat16 is the upper half of a float32, so the odd and the even elements each fill a vector with no
 * shuffle. */
#define DEFINE_FOR_FLOATS(op)                                                                     \
    STEP(op##_float16) { store_float16(out, op##_floats(load_float16(a), load_float16(b), c)); }  \
    STEP(op##_float32) { store_float32(out, op##_floats(load_float32(a), load_float32(b), c)); }  \
    STEP(op##_float64) {                                                                          \
        write_doubles(out, canonical_doubles(op##_doubles(read_doubles(a), read_doubles(b), c))); \
    }                                                                                             \
    STEP(op##_bfloat16) {                                                                         \
        words x = read_words(a), y = read_words(b);                                               \
        floats even = op##_floats((floats)(x << 16), (floats)(y << 16), c);                       \
        floats odd = op##_floats((floats)(x & 0xFFFF0000u), (floats)(y & 0xFFFF0000u), c);        \
        write_words(out, round_to_bfloat16(even) >> 16 | (round_to_bfloat16(odd) & 0xFFFF0000u)); \
    }                                                                                             \
    STREAM(op##_float16, LANES, 2, 2, 2)                                                          \
    STREAM(op##_bfloat16, LANES * 2, 2, 2, 2)                                                     \
    STREAM(op##_float32, LANES, 4, 4, 4)                                                          \
    STREAM(op##_float64, LANES / 2, 8, 8, 8)

DEFINE_FOR_FLOATS(sum)
DEFINE_FOR_FLOATS(min)
DEFINE_FOR_FLOATS(max)
DEFINE_FOR_FLOATS(prod)
DEFINE_FOR_FLOATS(blend)

#define DEFINE_CONVERSIONS(type, size)                                                         \
    STEP(to_float32_##type) { store_float32(out, load_##type(a)); }                            \
    STEP(from_float32_##type) { store_##type(out, load_float32(a)); }                          \
    STEP(stage_##type) { store_float32(out, (float)c[0] * load_##type(a) + load_float32(b)); } \
    STREAM(stage_##type, LANES, 4, size, 4)                                                    \
    STREAM(to_float32_##type, LANES, 4, size, 0)                                               \
    STREAM(from_float32_##type, LANES, size, 4, 0)

DEFINE_CONVERSIONS(float16, 2)
DEFINE_CONVERSIONS(bfloat16, 2)
DEFINE_CONVERSIONS(float32, 4)
DEFINE_CONVERSIONS(float64, 8)

#define DEFINE_INTEGER(name, element, expression)                          \
    STEP(name) {                                                           \
        typedef element vector __attribute__((vector_size(VECTOR_BYTES))); \
        vector x = (vector)read_words(a), y = (vector)read_words(b);       \
        write_words(out, (words)(expression));                             \
    }                                                                      \
    STREAM(name, VECTOR_BYTES / sizeof(element), sizeof(element), sizeof(element), sizeof(element))

/* Sums and products wrap, so they are unsigned whatever the type. */
#define DEFINE_INTEGERS(type, element, wrapping)                     \
    DEFINE_INTEGER(sum_##type, wrapping, x + y)                      \
    DEFINE_INTEGER(prod_##type, wrapping, (x * y))                   \
    DEFINE_INTEGER(min_##type, element, CHOOSE(vector, x < y, x, y)) \
    DEFINE_INTEGER(max_##type, element, CHOOSE(vector, x > y, x, y)) \
    DEFINE_INTEGER(band_##type, wrapping, (x & y))                   \
    DEFINE_INTEGER(bor_##type, wrapping, x | y)                      \
    DEFINE_INTEGER(bxor_##type, wrapping, x ^ y)

DEFINE_INTEGERS(int8, int8_t, uint8_t)
DEFINE_INTEGERS(int16, int16_t, uint16_t)
DEFINE_INTEGERS(int32, int32_t, uint32_t)
DEFINE_INTEGERS(int64, int64_t, uint64_t)
DEFINE_INTEGERS(uint8, uint8_t, uint8_t)
DEFINE_INTEGERS(uint16, uint16_t, uint16_t)
DEFINE_INTEGERS(uint32, uint32_t, uint32_t)
DEFINE_INTEGERS(uint64, uint64_t, uint64_t)

/* Any byte but 0 is true, and true comes out as 1. */
#define DEFINE_BOOLEAN(op, sign) DEFINE_INTEGER(op##_boolean, int8_t, ((x != 0) sign (y != 0)) & 1)

DEFINE_BOOLEAN(sum, |)
DEFINE_BOOLEAN(min, &)
DEFINE_BOOLEAN(max, |)
DEFINE_BOOLEAN(prod, &)
DEFINE_BOOLEAN(band, &)
DEFINE_BOOLEAN(bor, |)
DEFINE_BOOLEAN(bxor, ^)
