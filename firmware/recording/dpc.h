/* Takes the place of an exported controller in the image that records open-loop experiments.
 * The host sees the hash of 0 and refuses to close the loop, in which the motor would be off. */
#ifndef DPC_H
#define DPC_H

#define DPC_NY 1
#define DPC_NU 1
#define DPC_PREVIEW 0
#define DPC_PERIOD_US 10000
#define DPC_HASH 0u

typedef char dpc_state;

#define dpc_reset(state) ((void)(state))
#define dpc_step(state, y, r, u) (*(u) = 0.0f, 1u)

#endif
