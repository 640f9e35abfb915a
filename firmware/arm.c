#include "arm.h"

#include "board.h"

#define AS5600_STATUS 0x0B
#define AS5600_STATUS_MD 0x20 /* magnet detected */
#define AS5600_RAW_ANGLE 0x0C /* unlike ANGLE, not scaled by what an earlier program set */

#define SENSOR_SIGN 1 /* -1 for a sensor that counts down as thrust lifts the arm */
#define MAX_VOLTS 3.7f
#define RAD_PER_COUNT (6.283185307f / FULL_TURN)
#define DEGREES(angle) ((angle) * FULL_TURN / 360)

#define LOWEST DEGREES(-60)
#define HIGHEST DEGREES(150)
#define LARGEST_MOVE DEGREES(22) /* a period: twice the speed of a fall from the top */
#define STILL_BAND DEGREES(1)    /* peak to peak */
#define STILL_PERIODS 100        /* longer than one swing */

/* A sensor counts as frozen when the duty moves far and the reading stays exactly the same. */
#define FAR_DUTY 3.5f     /* 4 steps of duty or more, which move a free arm by over 40 counts */
#define FROZEN_PERIODS 40 /* in logs of real rigs the arm responds within 12 */
#define SURGE_DUTY 16     /* a rise that could throw the arm over the top within FROZEN_PERIODS */
#define SURGE_PERIODS 20  /* a hand that holds the arm still trembles sooner than this */
#define SMOOTHING 4       /* periods over which the duty is averaged, as the rotor does */
#define HOLDING_DUTY 160  /* the weakest rig known, the paper's, holds the arm level at 119 */

static int32_t raw;    /* the last reading */
static int32_t counts; /* from the zero, unwrapped */
static unsigned duty;  /* as arm_drive last set it */

static struct {
    unsigned lift_off; /* the arm may hang still at any duty below this one */
    float mean_duty;   /* smoothed, and never below lift_off */
    float answered;    /* mean_duty when the reading last changed */
    int32_t reading;
    int32_t periods; /* since mean_duty first went far from `answered` */
} response;

static struct {
    int32_t periods, low, high, sum;
} watch;

static cause_t read_sensor(void)
{
    uint8_t status, angle[2];
    if (!board_sensor_read(AS5600_STATUS, &status, 1) ||
        !board_sensor_read(AS5600_RAW_ANGLE, angle, 2))
        return NO_SENSOR;
    if (!(status & AS5600_STATUS_MD))
        return NO_MAGNET;
    raw = (angle[0] << 8 | angle[1]) % FULL_TURN;
    return NONE;
}

cause_t arm_begin(void)
{
    counts = 0;
    watch.periods = 0;
    board_sensor_reset();
    return read_sensor();
}

cause_t arm_measure(void)
{
    int32_t before = raw;
    cause_t fault = read_sensor();
    if (fault != NONE)
        return fault;

    /* The shorter way round, since the sensor may wrap anywhere in the arm's travel. */
    int32_t move = (raw - before + FULL_TURN + FULL_TURN / 2) % FULL_TURN - FULL_TURN / 2;
    if (move < -LARGEST_MOVE || move > LARGEST_MOVE)
        return JUMP;
    counts += SENSOR_SIGN * move;
    return NONE;
}

cause_t arm_check_limits(void)
{
    return counts < LOWEST || counts > HIGHEST ? ANGLE_LIMIT : NONE;
}

float arm_angle(void)
{
    return (float)counts * RAD_PER_COUNT;
}

bool arm_is_still(void)
{
    if (watch.periods == 0) {
        watch.low = watch.high = counts;
        watch.sum = 0;
    }
    watch.low = counts < watch.low ? counts : watch.low;
    watch.high = counts > watch.high ? counts : watch.high;
    watch.sum += counts;
    watch.periods = (watch.periods + 1) % STILL_PERIODS;
    return watch.periods == 0 && watch.high - watch.low <= STILL_BAND;
}

void arm_zero(void)
{
    int32_t half = watch.sum < 0 ? -STILL_PERIODS / 2 : STILL_PERIODS / 2; /* to round */
    counts -= (watch.sum + half) / STILL_PERIODS;
}

void arm_note_lift_off(void)
{
    response.lift_off = duty;
    response.mean_duty = response.answered = (float)duty;
    response.periods = 0;
}

/* The duty is compared with its value at the last change of the reading, and not with the last
 * period's, so an input that creeps is caught as well as one that jumps. */
cause_t arm_check_response(void)
{
    unsigned pushing = duty > response.lift_off ? duty : response.lift_off;
    response.mean_duty += ((float)pushing - response.mean_duty) / SMOOTHING;
    if (raw != response.reading) {
        response.reading = raw;
        response.periods = 0;
        response.answered = response.mean_duty;
    }
    float change = response.mean_duty - response.answered;
    bool far = change > FAR_DUTY || change < -FAR_DUTY;
    /* An input that is already at its limit cannot move further, but no free arm rests there. */
    if (response.periods > 0 || far || response.mean_duty > HOLDING_DUTY)
        response.periods++;
    int32_t patience = change > SURGE_DUTY ? SURGE_PERIODS : FROZEN_PERIODS;
    return response.periods < patience ? NONE : FROZEN;
}

void arm_drive(float volts)
{
    /* Volts are an RMS value, so duty goes with their square. NaN fails the first comparison. */
    float share = volts > 0.0f ? volts / MAX_VOLTS : 0.0f;
    share = share < 1.0f ? share : 1.0f;
    duty = (unsigned)(FULL_DUTY * share * share + 1e-4f);
    board_motor(duty);
}
