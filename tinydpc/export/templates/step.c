$banner
/* With the filter state s, the past inputs q, the readings y and the reference window R:
 *
 *     y  = predict s, if y is wild
 *     z  = clip(features (s, q, y, R, 1))       the errors e, then the context c, which ends in 1
 *     u  = c' gains z + net(e, c)               clipped by the guards, the slew and the limits
 *     s' = clip(update (s, q, y, R, 1, u))
 *
 * All arithmetic is in integers. The constants were scaled so that no signed sum can overflow.
 */
#include "$prefix.h"

/* C99 leaves these to the compiler. */
typedef char shifts_keep_the_sign[(-2 >> 1) == -1 ? 1 : -1];
typedef char conversions_wrap[(int32_t)0xFFFFFFFFUL == -1 ? 1 : -1];
typedef char floats_have_32_bits[sizeof(float) == 4 ? 1 : -1];

#define WEIGHTS_IN_RAM $weights_in_ram
#define ERRORS $errors /* features before the context */
#define CONTEXTS $contexts /* features that the network's thresholds read */
#define NETWORK $network /* 0 in a linear controller */
#define SMOOTH $smooth /* whether its neurons go through tanh */
#define GUARDS $guards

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
#define INLINE static inline __attribute__((always_inline, unused))
#define OUTLINE static __attribute__((noinline, unused))
#define USUALLY(condition) __builtin_expect(condition, 1)
#else
#define INLINE static inline
#define OUTLINE static
#define USUALLY(condition) (condition)
#endif

enum { NY = ${PREFIX}_NY, NU = ${PREFIX}_NU };

/* Where each signal starts in the vector v. NEXT is s', P the predicted y, N the network's output,
 * G the rows of gains z, with N in the last, and CENTRES those of the guards. */
enum { $slots };
enum { NS = Q - S, NQ = Y - Q, NR = NEXT - R, NC = (CENTRES - G) / NU };

#define FULL INT32_C(0x40000000) /* no entry of v but N is larger */
#define NOT_A_NUMBER ${PREFIX}_NOT_A_NUMBER
#define GROWTH $growth /* the most by which a true innovation grows in a sample */

/* A reading enters v as (clip(count) - centre) * gain. It is absurd beyond centre +- sane.
 * A gate of 0 is none, and a column of r is read only if it has_r. */
static const struct sensor {
    int32_t exponent, y_low, y_high, r_low, r_high, centre, gain, sane, gate, has_r;
} sensors[NY] = {
$sensors
};

/* An input enters v as (count - centre) << shift, and its demand is that >> wide.
 * It changes by at most `move` counts in a sample; 0 is no limit. */
static const struct actuator {
    int32_t exponent, low, high, safe, move, centre, shift, wide;
} actuators[NU] = {
$actuators
};

INLINE int32_t clip(int32_t x, int32_t low, int32_t high) {
    if (x < low) x = low;
    return x > high ? high : x;
}

INLINE int32_t shift_up(int32_t x, int32_t shift) { return (int32_t)((uint32_t)x << shift); }

INLINE int32_t saturate(int32_t x, int bits) {
    int32_t half = shift_up(1, bits - 1);
    return clip(x, -half, half - 1);
}

/* sum + coefficients . x, for at least one term. */
OUTLINE int64_t dot(int64_t sum, const int32_t *coefficients, const int32_t *x, int terms) {
    const int32_t *end = x + terms;
    do sum += (int64_t)READ32(*coefficients++) * *x++;
    while (x != end);
    return sum;
}

$tables

INLINE int16_t activate(int32_t saturated) {
#if SMOOTH /* 32767 tanh(x) for x from -6 to 6, from entries that are 128 counts apart */
    const int16_t *entry = &tanh_table[256] + (saturated >> 7);
    int32_t below = READ16(entry[0]);
    int32_t rise = (READ16(entry[1]) - below) * (saturated & 127);
    return (int16_t)(below + (rise >> 7));
#else /* a neuron's span starts at zero and fills int16, so the saturation has rectified it */
    return (int16_t)saturated;
#endif
}

$kernel

INLINE int is_absurd(int32_t count, const struct sensor *p) {
    return count < p->centre - p->sane || count > p->centre + p->sane;
}

/* Puts one count of r into its entry of v, and returns status bits. */
INLINE unsigned enter_reference(int32_t *entry, int32_t count, const struct sensor *p) {
    unsigned status = 0;
    if (!USUALLY((uint32_t)count - (uint32_t)p->r_low <= (uint32_t)(p->r_high - p->r_low))) {
        status = is_absurd(count, p) ? ${PREFIX}_BAD_INPUT : ${PREFIX}_REFERENCE_CLIPPED;
        count = count < p->r_low ? p->r_low : p->r_high;
    }
    *entry = (count - p->centre) * p->gain;
    return status;
}

INLINE void enter_input(int32_t *entry, int32_t count, const struct actuator *a) {
    *entry = shift_up(clip(count, a->low, a->high) - a->centre, a->shift);
}

/* The count nearest to `wanted` that the slew and the limits allow. */
INLINE int32_t move_to(int32_t wanted, int32_t last, const struct actuator *a) {
    if (a->move && last != NOT_A_NUMBER) wanted = clip(wanted, last - a->move, last + a->move);
    return clip(wanted, a->low, a->high);
}

/* After a reset: s from the first readings, and a queue full of the input that holds them. */
OUTLINE void begin(${prefix}_state *state) {
    int32_t *v = state->v;
    (void)start(v);
    for (int i = 0; i < NU; i++) {
        const struct actuator *a = &actuators[i];
        int32_t held = clip(a->centre + (v[U + i] >> a->shift), a->low, a->high);
        if (state->last[i] == NOT_A_NUMBER) state->last[i] = held;
        enter_input(&v[U + i], held, a);
        for (int at = i; at < NQ; at += NU) v[Q + at] = v[U + i];
    }
    for (int i = 0; i < NY; i++) state->innovation[i] = FULL; /* no first reading is wild */
    state->started = 1;
}

/* Replaces each wild reading in v by its prediction, and returns status bits. */
INLINE unsigned screen(${prefix}_state *state, const int32_t *y) {
    int32_t *v = state->v;
    unsigned status = 0;
    int gated = 0;
    UNROLLED for (int i = 0; i < NY; i++) gated |= sensors[i].gate != 0;
    if (gated) (void)predict(v);
    state->skipped = 0;
    UNROLLED for (int i = 0; i < NY; i++) {
        const struct sensor *p = &sensors[i];
        int wild = 0;
        if (p->gate) {
            int32_t innovation = v[Y + i] - v[P + i];
            int32_t size = innovation < 0 ? -innovation : innovation;
            wild = (size - p->gate) / GROWTH > state->innovation[i];
            state->innovation[i] = size;
            if (is_absurd(y[i], p)) wild = state->skipped = 1;
        }
        if (wild) {
            v[Y + i] = v[P + i];
            status |= ${PREFIX}_WILD_READING;
        } else if (y[i] < p->y_low || y[i] > p->y_high) {
            status |= ${PREFIX}_CLAMPED;
        }
    }
    return status;
}

/* The count of input i that the law and the guards ask for. */
INLINE int32_t demand(const int32_t *v, int i) {
    const struct actuator *a = &actuators[i];
    int32_t sum = v[G + (NC - 1) * NU + i];
    UNROLLED for (int j = 0; j < NC - 1; j++)
        sum += (int32_t)((int64_t)v[G + j * NU + i] * v[Z + ERRORS + j] >> 30);
#if GUARDS > 0
    UNROLLED for (int j = 0; j < GUARDS; j++) {
        int32_t centre = v[CENTRES + j * NU + i];
        const int32_t *edge = &edges[2 * j * NU + i];
        sum = clip(sum, centre + READ32(edge[0]), centre + READ32(edge[NU]));
    }
#endif
    sum = clip(sum, -FULL >> a->wide, FULL >> a->wide);
    return a->centre + (shift_up(sum, a->wide) >> a->shift);
}

/* One sample, from the counts of y, and R in v with its status, to the counts of u in `last`. */
static unsigned control(${prefix}_state *state, const int32_t *y, unsigned status) {
    int32_t *v = state->v;
    UNROLLED for (int i = 0; i < NY; i++) {
        const struct sensor *p = &sensors[i];
        int may_skip = p->gate && y[i] != NOT_A_NUMBER && state->started && !state->skipped;
        if (is_absurd(y[i], p) && !may_skip) status |= ${PREFIX}_BAD_INPUT;
        v[Y + i] = (clip(y[i], p->y_low, p->y_high) - p->centre) * p->gain;
    }
    state->stepped = !(status & ${PREFIX}_BAD_INPUT);
    if (!state->stepped) {
        for (int i = 0; i < NU; i++)
            state->last[i] = move_to(actuators[i].safe, state->last[i], &actuators[i]);
        return ${PREFIX}_BAD_INPUT;
    }

    /* s and q move on only now, so that until this step `applied` could redo the last update. */
    if (!state->started) begin(state);
    UNROLLED for (int i = 0; i < NS; i++) v[S + i] = v[NEXT + i];
    for (int i = NQ - 1; i >= NU; i--) v[Q + i] = v[Q + i - NU];
    UNROLLED for (int i = 0; i < NU; i++) v[Q + i] = v[U + i];

    status |= screen(state, y);
    if (features(v)) status |= ${PREFIX}_CLAMPED;
#if NETWORK
    int16_t x[ERRORS + CONTEXTS];
    UNROLLED for (int i = 0; i < ERRORS + CONTEXTS; i++) {
        int shift = READ16(feature_shifts[i]);
        x[i] = (int16_t)saturate((v[Z + i] + shift_up(1, shift - 1)) >> shift, 16);
    }
    network(x, &v[N]);
#endif
    (void)law(v); /* it never clips */
    UNROLLED for (int i = 0; i < NU; i++) {
        state->last[i] = move_to(demand(v, i), state->last[i], &actuators[i]);
        enter_input(&v[U + i], state->last[i], &actuators[i]);
    }
    return update(v) ? status | ${PREFIX}_CLAMPED : status;
}

/* IEEE 754 binary32, taken apart by hand: several times quicker than a soft-float library. */
typedef union {
    float value;
    uint32_t bits;
} binary32;

#define SIGN UINT32_C(0x80000000)

/* value * 2^exponent, rounded towards zero and clipped to +-FULL; or NOT_A_NUMBER. */
INLINE int32_t to_count(float value, int32_t exponent) {
    binary32 x = {value};
    int biased = (uint8_t)(x.bits >> 23), shift = 127 + 31 - (int)exponent - biased;
    int32_t magnitude;
    if (USUALLY(shift >= 2 && shift <= 31)) /* the implied leading 1 goes to bit 31 */
        magnitude = (int32_t)((x.bits << 8 | SIGN) >> shift);
    else if (biased == 255) return NOT_A_NUMBER;
    else magnitude = shift < 2 ? FULL : 0;
    int32_t sign = (int32_t)x.bits >> 31;
    return (magnitude ^ sign) - sign;
}

/* count * 2^-exponent, which is exact because |count| < 2^24. */
static float to_float(int32_t count, int32_t exponent) {
    binary32 x = {0.0f};
    uint32_t mantissa = (uint32_t)(count < 0 ? -count : count);
    int biased = 127 + 31 - (int)exponent;
    if (count == 0) return x.value;
    UNROLLED for (int i = 4; i >= 0; i--) { /* move the leading 1 to bit 31 */
        int shift = 1 << i;
        if (mantissa >> (32 - shift) == 0) {
            mantissa <<= shift;
            biased -= shift;
        }
    }
    x.bits = (count < 0 ? SIGN : 0) | (uint32_t)biased << 23 | (mantissa & ~SIGN) >> 8;
    return x.value;
}

void ${prefix}_reset(${prefix}_state *s) {
    for (int i = 0; i < NV; i++) s->v[i] = 0;
    for (int i = 0; i < NY; i++) s->innovation[i] = 0;
    for (int i = 0; i < NU; i++) s->last[i] = NOT_A_NUMBER;
    s->started = s->stepped = s->skipped = 0;
}

unsigned ${prefix}_step(${prefix}_state *s, const float *y, const float *r, float *u) {
    int32_t counts[NY];
    unsigned status = 0;
    UNROLLED for (int i = 0; i < NY; i++) {
        const struct sensor *p = &sensors[i];
        counts[i] = to_count(y[i], p->exponent);
        if (!p->has_r) continue;
        for (int at = i; at < NR; at += NY)
            status |= enter_reference(&s->v[R + at], to_count(r[at], p->exponent), p);
    }
    status = control(s, counts, status);
    for (int i = 0; i < NU; i++) u[i] = to_float(s->last[i], actuators[i].exponent);
    return status;
}

unsigned ${prefix}_step_counts(${prefix}_state *s, const int32_t *y, const int32_t *r, int32_t *u) {
    unsigned status = 0;
    for (int i = 0; i < NY; i++) {
        for (int at = i; sensors[i].has_r && at < NR; at += NY)
            status |= enter_reference(&s->v[R + at], r[at], &sensors[i]);
    }
    status = control(s, y, status);
    for (int i = 0; i < NU; i++) u[i] = s->last[i];
    return status;
}

void ${prefix}_applied(${prefix}_state *s, const float *u) {
    int32_t counts[NU];
    for (int i = 0; i < NU; i++) counts[i] = to_count(u[i], actuators[i].exponent);
    ${prefix}_applied_counts(s, counts);
}

void ${prefix}_applied_counts(${prefix}_state *s, const int32_t *u) {
    for (int i = 0; i < NU; i++) {
        if (u[i] != NOT_A_NUMBER) s->last[i] = clip(u[i], -FULL, FULL);
        if (s->stepped) enter_input(&s->v[U + i], s->last[i], &actuators[i]);
    }
    if (s->stepped) (void)update(s->v);
}
