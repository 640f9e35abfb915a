"""The constants of the default recipe, each with its reason. The problem file has the rest."""

# ---- Random plants ----
VARIED = 0.7  # the chance that a parameter differs: a rig is seldom wrong in every way at once
ENDS = 0.6  # factors and setpoints are Beta(ENDS, ENDS): crowded towards the ends, which are hard
SHIFT = 0.1  # a default spread moves a steady input or a limited state by at most this many scales
SIGMAS = 2  # a spread covers at least this many standard errors of the fit...
WIDEST = 2.0  # ...up to this factor; a parameter that is known still less has little effect
DELAYED = 0.3  # the share of plants whose delay is not the model's

# ---- Plants that are there for margin: they must be stable, and their limits hardly count ----
OVERDELAYED = 0.15  # the share with more delay than is asked for
BOOSTED = 0.1  # the share whose input moves are multiplied or divided...
BOOST = 4 / 3  # ...by this much more than the gain margin that is asked for: 2 for 1.5
RAISED = 0.8  # the share that are multiplied, if the plant is stable and bears less gain well...
BEYOND = 1.2  # ...and by this much more again, since a rollout hardly sees a slight oscillation
MILDEST = 0.5  # the least power of those factors: a wild oscillation has no useful gradient
MEAN_RATE = 0.1  # the moves are about a mean that follows at this rate for each settling time
BURDENED = 0.08  # the share under a heavy load, if none is declared and the plant could run away
HEAVY = 0.6  # that load, as a share of what the input has to spare

# ---- Loads ----
LOAD = 0.05  # on each input, as a share of half its span, if the problem declares none
SPARE_LOAD = 0.01  # the same, beside a declared one: what the model leaves out
GUSTS = 0.003  # white noise on each input, as a share of half its span
JUMP = 0.3  # the chance in each rollout that a load jumps
REACTION = 2  # samples to see a jump and answer it, the first reading being taken for wild

# ---- Episodes ----
POOL = 4096  # settled plants to go on with; finding their equilibria is too slow to repeat
REPLACED = 0.3  # the chance that a column goes on with another plant after a rollout
RESET = 0.15  # the chance that its controller has just been reset
COLD = 0.7  # the chance that such a plant starts from rest, and not from an equilibrium
BUSY = 4  # rollouts in which things happen, in a run of verification; the first is from a reset
RUNAWAY = 12  # scales from the operating point at which a state is stopped, and its run is lost
HORIZON = (40, 150)  # samples to settle in: fewer hide slow motions, and more cost too many steps
WRONG = 0.3  # the chance of one slightly wrong reading, in a rollout with a steady reference
RELEASE = (0.15, 0.4)  # a hold ends in this part of a rollout, so that the recovery is seen
CALM, SETTLED = 0.3, 0.88  # the parts of a rollout after which a plant should be still or settled

# ---- The default controller ----
HEADROOM = 3.0  # scales by which an error may exceed the range of the equilibria, unclipped
Y_RANGE = 5.0  # scales beyond the equilibria that a reading may lie: a clipped one hides all motion
SILENCE = 0.03  # the first layer's least threshold, in the errors' usual sizes
PREVIEW_PARTS = 6  # the preview enters as this many means; more cost cycles and gain nothing
GATE, GATE_SIGMAS = 0.025, 8  # a wild innovation exceeds this share of y's scale, and of its noise
STATE_NOISE, LOAD_NOISE = 0.03, 0.15  # the observer's first guess: scales in a settling time
LEAST_NOISE = 1e-3  # of y's scale: a sensor is never taken to be better, since the model is not
TIMING = 0.1  # an error of one settling time in the dead time counts as this much noise
LEAST_LOAD = 0.25  # scales of d beyond those of the random plants at rest, for their transients
USUAL_INNOVATION = 0.2  # of y's scale, in a large move on a plant that differs from the model
THRESHOLD = 0.1  # the size of the first thresholds, small so that most neurons start out active
LAST_LAYER = 0.1  # on its first weights, so that training starts from the linear law
FINE = 0.1  # on the weights that move a target or a guard, which need finer steps than the rest
GUARD_AHEAD = 8  # samples; a state that the input moves less directly is left to the network
GUARD_OVERSHOOT = 0.1  # that a guard may have on a plant with too much delay
GUARD_MARGIN = 0.05  # the share of the room at which a guard starts; training moves it

# ---- The loss ----
AFTER_RESET = 6  # times the usual margin, since the observer has yet to learn the plant
LIMIT_KNEE = 0.5  # above it the limit penalty counts logarithmically: some runs are past saving
OWN_COST = 6.0  # the usual size that the user's cost is given, if nothing is tracked beside it
PACE, FOR_MARGIN = 0.2, 4.0  # on (2a) and on rest, for a plant that need only be stable
UNJUDGED = 0.01  # on limits that verification does not judge, so that the law learns a way back
FOR_HOLDS = 3.0  # on a rollout with a hold, whose high cost the knee would mute
MOVING = 0.1  # the share of `absolute` that counts while the reference has just moved
SHORT = 0.6  # the share of `release` on an error that is short of the reference, and not past it
LINEAR_MARGIN = 1.12  # times the gain margin asked for, at which the linear loop must settle
UNSTABLE = 0.04  # the weight of its growth in a settling time
DECAY = 0.15  # in a settling time: the least that counts as dying out
WATCHED = 8  # settling times after which only the slowest motion is left
LONGEST_QUEUE = 100  # the matrix powers cost its cube; beyond it, only rollouts train the margin

# ---- Training ----
WORK = 100_000  # steps x samples in a rollout
FEWEST_STEPS = 500  # however long a rollout is
GRADIENT_CLIP = 0.05  # on the norm, since one unstable rollout has a gradient of any size
CHECKPOINTS = 8
TOLERANCE = 0.02  # a later checkpoint wins unless its noisy validation loss is this much worse
BLOW_UP = 0.06  # a validation loss that is this much worse than the lowest is rolled back...
SLOWER, ROLLBACKS = 0.5, 10  # ...and the rate is multiplied by this, at most so many times

# ---- Meeting the criteria ----
BROKEN = 0.2  # of the runs that may break a limit, the share that the multipliers aim at
PENALTY_RATE = 0.004  # the change of a multiplier's logarithm in a step with no limit broken
PENALTY_JUMP = 30  # at most this many times that, the other way, in a step with many
PENALTY_RANGE = (0.3, 20.0)  # some runs cannot be saved, and must not drown the other terms
ROUNDS, ROUND = 3, 1 / 3  # further rounds of training, and their share of its steps and its rate
AFRESH, OTHER = 2, 2**32  # after so many failed rounds, start again with this added to the seed
PRICE = 0.3  # the share by which a round may raise the loss, to pass a criterion
STRESS = 3.0  # the factor on the multiplier of a criterion that a round has missed...
LIMIT_STRESS = 1.7  # ...and on that of the limits, which adjusts itself further and costs tracking
AIM = 0.5  # of the runs that may break a limit, the share at which a round is content


def steps(horizon: int) -> int:
    """Of training, unless the problem file gives them. Short rollouts need no more steps."""
    return max(WORK // max(horizon, 60), FEWEST_STEPS)
