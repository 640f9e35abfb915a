/* Explicit MPC behind the interface of a tinydpc controller. Written by benchmarks/empc.py. */
#ifndef DPC_H
#define DPC_H

#include <stdint.h>

#define DPC_NY 1
#define DPC_NU 1
#define DPC_PREVIEW 0
#define DPC_PERIOD_US 10000UL
#define DPC_Y0_LOW (-1.0f) /* the limits of the angle */
#define DPC_Y0_HIGH 2.5f
#define DPC_HASH UINT32_C($hash)

/* Status bits. */
#define DPC_BAD_INPUT 1u /* NaN, infinite or absurd y or r: u is at its lower limit */
#define DPC_REFERENCE_CLIPPED 2u /* r lay outside the limits of the angle */
#define DPC_CLAMPED 4u /* the state lay outside the box, or in no region */

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
    float angle; /* the previous measurement */
    float sum;   /* of angle - r over the previous samples */
    uint8_t started;
} dpc_state;

void dpc_reset(dpc_state *s);
unsigned dpc_step(dpc_state *s, const float *y, const float *r, float *u);

#ifdef __cplusplus
}
#endif

#endif
