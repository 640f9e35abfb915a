"""The AeroShield: a propeller on a pendulum arm. The paper's (5), with spin-up and dry friction."""

import numpy as np


def plant(x, u, p):
    angle, rate, rotor = x  # rad, rad/s, and the rotor's speed as the volts that sustain it
    (volts,) = u
    spin = rotor**2
    acceleration = (
        p.thrust * spin
        - p.stiffness * np.sin(angle)
        - p.damping * rate
        - p.friction * np.tanh(rate / 0.05)
    )
    spin_up = p.rotor_rate * (volts**2 - p.dead_band - spin)
    return [rate, acceleration, spin_up]


def actuator(u):
    """The driver sets an 8-bit duty cycle, rounded down, whose RMS voltage is the command."""
    duty = np.floor(255 * (u[0] / 3.7) ** 2 + 1e-4) / 255
    return [3.7 * np.sqrt(duty)]
