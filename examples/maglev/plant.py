"""A steel ball under an electromagnet: unstable, since the pull grows as the gap closes."""

GRAVITY = 9810.0  # mm/s^2


def plant(x, u, p):
    gap, speed, current = x  # mm below the magnet, mm/s, A
    pull = p.force * (current / (gap + p.core)) ** 2
    return [speed, GRAVITY - pull, (u[0] / p.resistance - current) / p.lag]
