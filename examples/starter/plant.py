"""A DC motor that turns a load at a set speed. Replace it with your own plant.

x, u and the result are sequences in the order of [states] and [inputs] in problem.toml, and p
holds its [parameters]. Each value is really many at once, so use NumPy's functions (np.sin, not
math.sin) and np.where, np.minimum or np.clip in place of `if`.
"""

import numpy as np


def plant(x, u, p):
    """The time derivative of each state."""
    speed, current = x
    (volts,) = u
    drag = p.drag * speed * np.abs(speed)
    return [
        p.torque * current - drag,
        (volts - p.resistance * current - p.back_emf * speed) / p.inductance,
    ]
