/* A small controller with the exported interface, which misbehaves on request. */
#ifndef DPC_H
#define DPC_H

#define DPC_NY 1
#define DPC_NU 1
#define DPC_PREVIEW 3
#define DPC_PERIOD_US 10000
#define DPC_HASH 0x1234ABCDu

typedef struct {
    float sum;
} dpc_state;

void dpc_reset(dpc_state *s);
unsigned dpc_step(dpc_state *s, const float *y, const float *r, float *u);

#endif
