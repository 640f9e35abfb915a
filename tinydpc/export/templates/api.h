$banner
#ifndef ${PREFIX}_H
#define ${PREFIX}_H

#include <stdint.h>

#define ${PREFIX}_NY $ny /* outputs, then measured disturbances */
#define ${PREFIX}_NU $nu /* inputs */
#define ${PREFIX}_PREVIEW $preview /* future reference samples */
#define ${PREFIX}_PERIOD_S ($period) /* call the step this often */
#define ${PREFIX}_PERIOD_US ${period_us}UL /* the same, to the nearest microsecond */
#define ${PREFIX}_HASH ${hash}UL /* of all that decides the step's results */

/* The signals, in the plant's units. A count is 2^-EXPONENT of that unit. */
$signals

/* Status bits. */
#define ${PREFIX}_BAD_INPUT 1u /* NaN, infinite or absurd y or r: u goes to its safe value */
#define ${PREFIX}_REFERENCE_CLIPPED 2u /* r lay outside the setpoints that training covered */
#define ${PREFIX}_CLAMPED 4u /* y, an estimate or a feature lay outside what training covered */
#define ${PREFIX}_WILD_READING 8u /* a y was too far from its prediction, which took its place */

#define ${PREFIX}_NOT_A_NUMBER INT32_MIN /* the count that stands for NaN */

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
    int32_t v[$slots]; /* every signal of the latest step; $prefix.c names them */
    int32_t innovation[${PREFIX}_NY]; /* the size of each y's latest one */
    int32_t last[${PREFIX}_NU]; /* the latest u in counts, from which the slew is measured */
    uint8_t started; /* a step has run the filter since the reset */
    uint8_t stepped; /* the latest step ran it */
    uint8_t skipped; /* the latest one that ran it had an absurd reading */
} ${prefix}_state;

/* Call before the first step. The next step starts the filter from its measurement. */
void ${prefix}_reset(${prefix}_state *s);

/* One sample. r is r[k], ..., r[k + ${PREFIX}_PREVIEW], ${PREFIX}_NY values each.
 * u is always within its limits and its slew. Returns status bits, 0 when all is well. */
unsigned ${prefix}_step(${prefix}_state *s, const float *y, const float *r, float *u);

/* After a step: what reached the plant instead of the u that it returned. NaN is ignored. */
void ${prefix}_applied(${prefix}_state *s, const float *u);

/* The same two with y, r and u in counts. */
unsigned ${prefix}_step_counts(${prefix}_state *s, const int32_t *y, const int32_t *r, int32_t *u);
void ${prefix}_applied_counts(${prefix}_state *s, const int32_t *u);

#ifdef __cplusplus
}
#endif

#endif
