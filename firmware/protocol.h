/* The frames on the serial line: fixed size, little-endian, no padding. See docs/hardware.md.
 * tinydpc/aeroshield/protocol.py is the other end, and a test holds the two together. */
#ifndef PROTOCOL_H
#define PROTOCOL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define COMMAND_SYNC 0xC5
#define REPORT_SYNC 0xD5
#define COMMAND_VALUES 8
#define HISTORY 256 /* samples that the board can send again */

typedef enum { HELLO, START_REFERENCE, START_INPUT, START_POTENTIOMETER, FEED, STOP } kind_t;

/* A run passes through these in order. The motor can turn only in CHECKING and RUNNING. */
typedef enum { IDLE, ZEROING, CHECKING, SETTLING, RUNNING, STOPPED } phase_t;

typedef enum {
    NONE,
    FINISHED,
    HOST_STOP,
    HOST_SILENT,
    STARVED,
    LATE,
    NO_SENSOR,
    NO_MAGNET,
    JUMP,
    ANGLE_LIMIT,
    SWINGING,
    REVERSED,
    NO_THRUST,
    RESET,
    CPU_FAULT,
    HANG,
    FROZEN,
} cause_t;

typedef struct {
    uint8_t sync;
    uint8_t kind;
    uint16_t sequence;            /* FEED: the number of values[0]. HELLO: a token to echo */
    uint32_t number;              /* START: samples to run. FEED, STOP: a sample to send again */
    float values[COMMAND_VALUES]; /* FEED: rad or V. START_POTENTIOMETER: its two ends, rad */
    uint32_t crc;
} command_t;

typedef struct {
    uint8_t sync;
    uint8_t phase;
    uint8_t cause;
    uint8_t status;    /* the flags of dpc_step */
    uint16_t sequence; /* RUNNING: this sample's number. IDLE: the token. Else: samples taken */
    uint16_t wanted;   /* the number of the first value that the board lacks */
    uint32_t hash;
    float r, y, u;
    uint32_t cycles; /* taken by dpc_step */
    uint32_t crc;
} report_t;

/* Starts as all zeros. */
typedef struct {
    union {
        command_t command;
        uint8_t bytes[sizeof(command_t)];
    };
    size_t count;
} parser_t;

/* Take one byte. Returns true if it completes parser->command, which lasts until the next call. */
bool protocol_parse(parser_t *parser, uint8_t byte);

/* Fill in the sync byte and the checksum. */
void protocol_seal(report_t *report);

#endif
