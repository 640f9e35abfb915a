"""A pole that is balanced on a cart."""

import numpy as np


def plant(x, u, p):
    _, speed, tilt, spin = x  # a tilt of 0 is upright
    lever, inertia, mass = p.bob * p.length, p.rod + p.bob * p.length**2, p.cart + p.bob
    force = u[0] + p.push - p.drag * speed + lever * spin**2 * np.sin(tilt)
    torque, coupling = lever * 9.81 * np.sin(tilt), lever * np.cos(tilt)
    determinant = mass * inertia - coupling**2
    return [
        speed,
        (inertia * force - coupling * torque) / determinant,
        spin,
        (mass * torque - coupling * force) / determinant,
    ]
