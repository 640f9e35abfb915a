"""Where the plant will run: the scales and the linear model that every default is derived from."""

from dataclasses import dataclass

from tinydpc.arrays import Array


@dataclass(frozen=True)
class Region:
    """Vectors are columns, in the plant's units."""

    x: Array  # the equilibrium in the middle of the setpoints
    u: Array
    y: Array
    a: Array  # a linear model of deviations from it, at the sampling period
    b: Array
    c: Array
    x_scale: Array  # how far each state strays from x in ordinary running
    y_scale: Array  # half the span of the setpoints
    u_scale: Array  # half the span of the input limits
    noise: Array  # standard deviation of each sensor
    rest: Array  # the state that a run starts from
    rest_y: Array
    steady_x: Array  # equilibria across the setpoints, one in each column
    steady_u: Array
    steady_y: Array
    settling: int  # samples that a moderate controller needs for a step
