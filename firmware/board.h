/* What the portable code needs from a board. due.c is the one implementation. */
#ifndef BOARD_H
#define BOARD_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "protocol.h"

#define PERIOD_US 10000
#define FULL_DUTY 255
#define FULL_TURN 4096 /* counts of the angle sensor, and of the potentiometer */

/* Start the clocks, the watchdog and the peripherals. Returns why the board was last reset. */
cause_t board_init(void);

/* Wait for the next period. Returns false at once if it has already begun. */
bool board_wait(void);

/* Without this call for about five periods, the board resets. */
void board_feed_watchdog(void);

/* A free-running count of processor cycles. */
uint32_t board_cycles(void);

/* Duty is 0 to FULL_DUTY. Zero works at any time, even before board_init and without RAM. */
void board_motor(unsigned duty);

/* Bring the sensor's bus to a known state, whatever an earlier reset or fault left behind. */
void board_sensor_reset(void);

/* Read `count` bytes from the AS5600, in bounded time. Returns false if it does not answer. */
bool board_sensor_read(uint8_t address, uint8_t *bytes, size_t count);

/* 0 to FULL_TURN - 1. */
unsigned board_potentiometer(void);

/* Point at some of the bytes that arrived since the last call, and return how many. */
size_t board_receive(const uint8_t **bytes);

/* Send at most two reports without waiting. They are dropped if the line is still busy. */
void board_send(const report_t *reports, size_t count);

#endif
