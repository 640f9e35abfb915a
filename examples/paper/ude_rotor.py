"""Equation (7) with a rotor that takes time to spin up. Thrust and drag are learned."""

import numpy as np


def plant(x, u, p):
    angle, rate, rotor = x
    acceleration = p.f_u(rotor**2) - p.f_x(rate) - p.g / p.l * np.sin(angle)
    return [rate, acceleration, p.rotor_rate * (u[0] ** 2 - rotor**2)]
