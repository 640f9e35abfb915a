"""The paper's universal differential equation, (7): f_u and f_x are networks."""

import numpy as np


def plant(x, u, p):
    angle, rate = x
    return [rate, p.f_u(u[0] ** 2) - p.f_x(rate) - p.g / p.l * np.sin(angle)]
