/* Fixed entry points and buffers through which the emulator drives an exported controller. */
#include "dpc.h"

static dpc_state state;
float readings[DPC_NY * (DPC_PREVIEW + 2)], u[DPC_NU];

void reset(void) { dpc_reset(&state); }
unsigned step(void) { return dpc_step(&state, readings, readings + DPC_NY, u); }
