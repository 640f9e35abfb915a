/* The 10 ms loop: take a sample, listen to the host, report. It touches no register. */
#include "arm.h"
#include "board.h"
#include "dpc.h"

#define QUEUE 256         /* values held ahead of the run, so that the host may be slow */
#define SILENT_PERIODS 24 /* with the period in which the last command came: 250 ms */
#define REST_PERIODS 2000 /* a fall from the horizontal dies away in about 12 s */

/* The gentle check raises the voltage slowly, and ends as soon as the arm has clearly moved. */
#define CHECK_PERIODS 300
#define CHECK_VOLTS 1.5f
#define CHECK_ANGLE 0.04f

_Static_assert(DPC_NY == 1 && DPC_NU == 1, "the AeroShield has one output and one input");
_Static_assert(DPC_PERIOD_US == PERIOD_US, "the AeroShield firmware samples every 10 ms");
_Static_assert(DPC_PREVIEW < QUEUE / 2, "the preview must be shorter than 128 samples");

static phase_t phase = STOPPED;
static cause_t cause;
static uint32_t periods; /* spent in this phase */
static uint32_t silence; /* periods since the last command */
static uint16_t token;   /* of the last HELLO */

static command_t job;   /* the START of this run */
static uint32_t taken;  /* samples so far */
static uint32_t queued; /* values so far */
static float queue[QUEUE];
static report_t history[HISTORY];
static dpc_state controller;

static bool active(void)
{
    return phase != IDLE && phase != STOPPED;
}

/* Every change of phase turns the motor off. */
static void enter(phase_t next)
{
    board_motor(0);
    phase = next;
    periods = 0;
}

/* End the run for this reason, unless it is NONE. The first reason is the one that is kept. */
static void stop(cause_t reason)
{
    if (reason != NONE && active()) {
        enter(STOPPED);
        cause = reason;
    }
}

/* ---- The phases of a run ---- */

static void wait_for_rest(void)
{
    if (!arm_is_still()) {
        if (periods >= REST_PERIODS)
            stop(SWINGING);
    } else if (phase == ZEROING) {
        arm_zero();
        enter(CHECKING);
    } else {
        dpc_reset(&controller);
        enter(RUNNING);
    }
}

static void check_gently(void)
{
    if (arm_angle() > CHECK_ANGLE) {
        arm_note_lift_off();
        enter(SETTLING);
    } else if (arm_angle() < -CHECK_ANGLE) {
        stop(REVERSED);
    } else if (periods >= CHECK_PERIODS) {
        stop(NO_THRUST);
    } else {
        arm_drive(CHECK_VOLTS / CHECK_PERIODS * (float)periods);
    }
}

/* The knob sets the far end of the preview, so the controller sees each move coming. */
static void queue_potentiometer(void)
{
    float share = (float)board_potentiometer() / (FULL_TURN - 1);
    float level = job.values[0] + share * (job.values[1] - job.values[0]);
    for (; queued <= taken + DPC_PREVIEW; queued++)
        queue[queued % QUEUE] = queued < job.number ? level : queue[(queued - 1) % QUEUE];
}

static void take_sample(void)
{
    report_t sample = {.phase = RUNNING, .sequence = (uint16_t)taken, .y = arm_angle()};
    if (job.kind == START_INPUT) {
        sample.u = queue[taken % QUEUE];
    } else {
        float window[DPC_PREVIEW + 1];
        for (uint32_t i = 0; i <= DPC_PREVIEW; i++)
            window[i] = queue[(taken + i) % QUEUE];
        uint32_t before = board_cycles();
        sample.status = (uint8_t)dpc_step(&controller, &sample.y, window, &sample.u);
        sample.cycles = board_cycles() - before;
        sample.r = window[0];
    }
    arm_drive(sample.u);
    history[taken++ % HISTORY] = sample;
}

static void run(void)
{
    if (taken == job.number) {
        stop(FINISHED);
        return;
    }
    if (job.kind == START_POTENTIOMETER)
        queue_potentiometer();
    if (queued <= taken + DPC_PREVIEW)
        stop(STARVED);
    else
        take_sample();
}

/* A fault changes the phase, so the steps after it are skipped. */
static void act(void)
{
    periods++;
    if (active())
        stop(arm_measure());
    if (active() && phase != ZEROING)
        stop(arm_check_limits());
    if (phase == RUNNING)
        stop(arm_check_response());
    if (phase == ZEROING || phase == SETTLING)
        wait_for_rest();
    if (phase == CHECKING)
        check_gently();
    if (phase == RUNNING)
        run();
}

/* ---- The host ---- */

/* Take the values that come next and fit. The host sends the rest again. */
static void queue_values(const command_t *command)
{
    for (unsigned i = 0; i < COMMAND_VALUES; i++)
        if ((uint16_t)(command->sequence + i) == (uint16_t)queued && queued - taken < QUEUE)
            queue[queued++ % QUEUE] = command->values[i];
}

/* Obeying a command twice does no harm, so the host repeats each until it sees the effect. */
static void obey(const command_t *command)
{
    switch (command->kind) {
    case HELLO:
        enter(IDLE);
        cause = NONE;
        token = command->sequence;
        taken = queued = 0;
        break;
    case START_REFERENCE:
    case START_INPUT:
    case START_POTENTIOMETER:
        if (phase == IDLE) { /* so that a late START cannot undo a stop */
            job = *command;
            enter(ZEROING);
            stop(arm_begin());
        }
        break;
    case FEED:
        if (active() && job.kind != START_POTENTIOMETER)
            queue_values(command);
        break;
    case STOP:
        stop(HOST_STOP);
        break;
    }
}

/* Returns the sample that the host asked to have again, or NULL. */
static const report_t *listen(void)
{
    static parser_t parser;
    const command_t *command = &parser.command;
    const report_t *again = NULL;
    const uint8_t *bytes;
    size_t count;

    silence++;
    while ((count = board_receive(&bytes)) > 0) {
        for (size_t i = 0; i < count; i++) {
            if (!protocol_parse(&parser, bytes[i]))
                continue;
            silence = 0;
            obey(command);
            if (command->number < taken && taken - command->number <= HISTORY)
                again = &history[command->number % HISTORY];
        }
    }
    if (silence >= SILENT_PERIODS)
        stop(HOST_SILENT);
    return again;
}

/* A new sample goes out even if the run has just stopped. The stop is reported next time. */
static void report(const report_t *again, bool has_sample)
{
    report_t reports[2];
    size_t count = 0;
    uint16_t sequence = phase == IDLE ? token : (uint16_t)taken;

    if (again)
        reports[count++] = *again;
    if (has_sample)
        reports[count++] = history[(taken - 1) % HISTORY];
    else
        reports[count++] = (report_t){.phase = phase, .cause = cause, .sequence = sequence};

    for (size_t i = 0; i < count; i++) {
        reports[i].wanted = (uint16_t)queued;
        reports[i].hash = DPC_HASH;
        protocol_seal(&reports[i]);
    }
    board_send(reports, count);
}

int main(void)
{
    cause = board_init();
    for (;;) {
        if (!board_wait())
            stop(LATE);
        board_feed_watchdog();
        uint32_t before = taken;
        act();
        const report_t *again = listen();
        report(again, taken > before);
    }
}
