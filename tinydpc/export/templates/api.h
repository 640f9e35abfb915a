$banner
#ifndef ${PREFIX}_H
#define ${PREFIX}_H

#include <stdint.h>

#define ${PREFIX}_NY $ny /* measured outputs */
#define ${PREFIX}_NU $nu /* inputs */
#define ${PREFIX}_PREVIEW $preview /* future reference samples */
#define ${PREFIX}_PERIOD_US ${period_us}UL /* call the step this often */
#define ${PREFIX}_HASH ${hash}UL /* of all that decides the step's results */

/* The signals, in the plant's units. A count is 2^-EXPONENT of that unit. */
$signals

/* Status bits. */
#define ${PREFIX}_BAD_INPUT 1u /* NaN, infinite or absurd y or r: u is safe, the state is kept */
#define ${PREFIX}_REFERENCE_CLIPPED 2u /* r lay outside the setpoints that training covered */
#define ${PREFIX}_CLAMPED 4u /* y, an estimate or a feature lay outside what training covered */

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
    int32_t s[$state_size]; /* the filter state, with 1.0 as 2^30 */
    uint8_t started;
} ${prefix}_state;

/* Call before the first step. The next step starts the filter from its measurement. */
void ${prefix}_reset(${prefix}_state *s);

/* One sample. r is r[k], ..., r[k + ${PREFIX}_PREVIEW], ${PREFIX}_NY values each.
 * u is always within its limits. Returns status bits, 0 when all is well. */
unsigned ${prefix}_step(${prefix}_state *s, const float *y, const float *r, float *u);

/* The same step with y, r and u in counts. */
unsigned ${prefix}_step_counts(${prefix}_state *s, const int32_t *y, const int32_t *r, int32_t *u);

#ifdef __cplusplus
}
#endif

#endif
