$banner
/* With the filter state s, the measurement y and the reference window R, each scaled to [-1, 1]:
 *
 *     z  = clip(features (s, y, R, 1))
 *     n  = net(z) - net(context * z)
 *     u  = clip(demand (s, y, R, 1, n))
 *     s' = clip(update (s, y, R, 1, u))
 *
 * All arithmetic is in integers. The constants were scaled so that no signed sum can overflow.
 */
#include "$prefix.h"

/* C99 leaves these to the compiler. */
typedef char shifts_keep_the_sign[(-2 >> 1) == -1 ? 1 : -1];
typedef char conversions_wrap[(int32_t)0xFFFFFFFFUL == -1 ? 1 : -1];
typedef char floats_have_32_bits[sizeof(float) == 4 ? 1 : -1];

#define WEIGHTS_IN_RAM $weights_in_ram
#define FEATURES $nz /* none in a linear controller */

#if defined(__AVR__) && !WEIGHTS_IN_RAM /* an AVR reads its flash with special instructions */
#include <avr/pgmspace.h>
#define TABLE(type) static const type PROGMEM
#define READ16(entry) ((int16_t)pgm_read_word(&(entry)))
#define READ32(entry) ((int32_t)pgm_read_dword(&(entry)))
#else
#if WEIGHTS_IN_RAM && defined(__ELF__) /* or the compiler moves them back to flash */
#define TABLE(type) static type __attribute__((used))
#else
#define TABLE(type) static const type
#endif
#define READ16(entry) (entry)
#define READ32(entry) (entry)
#endif

#ifdef __GNUC__
#define INLINE static inline __attribute__((always_inline))
#define OUTLINE static __attribute__((noinline, unused))
#define USUALLY(condition) __builtin_expect(condition, 1)
#else
#define INLINE static inline
#define OUTLINE static
#define USUALLY(condition) (condition)
#endif

enum { NS = $ns, NY = ${PREFIX}_NY, NU = ${PREFIX}_NU, NR = NY * (${PREFIX}_PREVIEW + 1) };

/* Where each signal starts in the vector v. */
enum { S = 0, Y = NS, R = Y + NY, CONSTANT = R + NR, U = CONSTANT + 1, N = U + NU, NV = N + NU };

#define ONE INT32_C(0x40000000) /* 1.0 in v */
#define HALF INT64_C(0x80000000) /* half of the last bit that a 64-bit sum keeps */

/* A reading enters v as (clip(count) - centre) * gain. Beyond the sane limits it is a fault. */
static const struct sensor {
    int32_t exponent, sane_low, sane_high, y_low, y_high, r_low, r_high, centre, gain;
} sensors[NY] = {
$sensors
};

static const struct actuator {
    int32_t exponent, low, high, safe;
} actuators[NU] = {
$actuators
};

/* The upper half of a sum, clipped to +-limit. */
INLINE int32_t narrow(int64_t sum, int32_t limit, unsigned *status) {
    int32_t value = (int32_t)(sum >> 32);
    if (USUALLY((uint32_t)value + (uint32_t)limit <= 2 * (uint32_t)limit)) return value;
    *status |= ${PREFIX}_CLAMPED;
    return value < 0 ? -limit : limit;
}

INLINE int32_t saturate(int32_t x) { return x < -32768 ? -32768 : x > 32767 ? 32767 : x; }

$kernel

/* Turns a count into its entry of v, in place. Returns `flag` if it lay outside low to high. */
INLINE unsigned scale(int32_t *entry, const struct sensor *p, int32_t low, int32_t high,
                      unsigned flag) {
    int32_t count = *entry;
    unsigned status = 0;
    if (!USUALLY(count >= low && count <= high)) {
        status = count >= p->sane_low && count <= p->sane_high ? flag : ${PREFIX}_BAD_INPUT;
        count = count < low ? low : high;
    }
    *entry = (count - p->centre) * p->gain;
    return status;
}

/* One sample: from the counts of y and R in v to the counts of u in v. */
static unsigned control(${prefix}_state *state, int32_t *v) {
    unsigned status = 0;
    for (int i = 0; i < NY; i++) {
        const struct sensor *p = &sensors[i];
        status |= scale(&v[Y + i], p, p->y_low, p->y_high, ${PREFIX}_CLAMPED);
        for (int at = R + i; at < R + NR; at += NY)
            status |= scale(&v[at], p, p->r_low, p->r_high, ${PREFIX}_REFERENCE_CLIPPED);
    }
    if (status & ${PREFIX}_BAD_INPUT) {
        for (int i = 0; i < NU; i++) v[U + i] = actuators[i].safe;
        return ${PREFIX}_BAD_INPUT;
    }

    v[CONSTANT] = ONE;
    if (!state->started) status |= start(v, state->s);
    state->started = 1;
    for (int i = 0; i < NS; i++) v[S + i] = state->s[i];
#if FEATURES > 0
    int16_t z[FEATURES];
    status |= features(v, z);
    network(z, &v[N]);
#endif
    (void)demand(v, &v[U]); /* an input at its limit is no cause for a flag */
    status |= update(v, state->s);

    for (int i = 0; i < NU; i++) { /* from -ONE...ONE to low...high, rounded */
        int32_t width = actuators[i].high - actuators[i].low;
        int64_t above_low = (int64_t)width * v[U + i] + (int64_t)(width + 1) * ONE;
        v[U + i] = actuators[i].low + (int32_t)(above_low >> 31);
    }
    return status;
}

/* IEEE 754 binary32, taken apart by hand: several times quicker than a soft-float library. */
typedef union {
    float value;
    uint32_t bits;
} binary32;

#define SIGN UINT32_C(0x80000000)

/* value * 2^exponent, rounded towards zero. NaN and all beyond +-2^30 give 2^30: not sane. */
INLINE int32_t to_count(float value, int exponent) {
    binary32 x = {value};
    uint32_t mantissa = x.bits << 8 | SIGN; /* the implied leading 1 is now bit 31 */
    int shift = 127 + 31 - exponent - (uint8_t)(x.bits >> 23);
    if (shift < 2) return ONE;
    int32_t magnitude = shift > 31 ? 0 : (int32_t)(mantissa >> shift);
    return x.bits & SIGN ? -magnitude : magnitude;
}

/* count * 2^-exponent, which is exact because |count| < 2^24. */
static float to_float(int32_t count, int exponent) {
    binary32 x = {0.0f};
    uint32_t mantissa = (uint32_t)(count < 0 ? -count : count);
    int biased = 127 + 31 - exponent;
    if (count == 0) return x.value;
    for (int shift = 16; shift > 0; shift /= 2) { /* move the leading 1 to bit 31 */
        if (mantissa >> (32 - shift) == 0) {
            mantissa <<= shift;
            biased -= shift;
        }
    }
    x.bits = (count < 0 ? SIGN : 0) | (uint32_t)biased << 23 | (mantissa & ~SIGN) >> 8;
    return x.value;
}

void ${prefix}_reset(${prefix}_state *s) {
    for (int i = 0; i < NS; i++) s->s[i] = 0;
    s->started = 0;
}

unsigned ${prefix}_step(${prefix}_state *s, const float *y, const float *r, float *u) {
    int32_t v[NV];
    for (int i = 0; i < NY; i++) {
        int exponent = (int)sensors[i].exponent;
        v[Y + i] = to_count(y[i], exponent);
        for (int at = i; at < NR; at += NY) v[R + at] = to_count(r[at], exponent);
    }
    unsigned status = control(s, v);
    for (int i = 0; i < NU; i++) u[i] = to_float(v[U + i], (int)actuators[i].exponent);
    return status;
}

unsigned ${prefix}_step_counts(${prefix}_state *s, const int32_t *y, const int32_t *r, int32_t *u) {
    int32_t v[NV];
    for (int i = 0; i < NY; i++) v[Y + i] = y[i];
    for (int i = 0; i < NR; i++) v[R + i] = r[i];
    unsigned status = control(s, v);
    for (int i = 0; i < NU; i++) u[i] = v[U + i];
    return status;
}
