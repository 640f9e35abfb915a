/* The AeroShield's arm in physical units: its angle, its motor, and the checks on both.
 * A function that returns a cause returns NONE when all is well. */
#ifndef ARM_H
#define ARM_H

#include "protocol.h"

/* Begin a run. Angles count from here until arm_zero is called. */
cause_t arm_begin(void);

/* Read and check the sensor. Call it once a period, before any of the following. */
cause_t arm_measure(void);

/* Whether the arm is inside its travel. This means nothing before arm_zero. */
cause_t arm_check_limits(void);

/* Radians from the zero. */
float arm_angle(void);

/* Watch the arm for one more period. True at the end of each second in which it hung still. */
bool arm_is_still(void);

/* Take the mean angle of that second as zero. */
void arm_zero(void);

/* Note that the present duty has just lifted the hanging arm. */
void arm_note_lift_off(void);

/* Whether the reading still responds to the motor. Call it once a period, after lift-off. */
cause_t arm_check_response(void);

/* Set the motor as the vendor's library does. Anything but a positive number turns it off. */
void arm_drive(float volts);

#endif
