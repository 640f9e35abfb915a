"""Five textbook plants, each a fuller simulation than the equations of its namesake in examples/.

A module makes its plant's logs, holds a conventional baseline, and scores any controller.
"""

from benchmarks.plants import buck, cartpole, heater, room, servo
from benchmarks.plants.loop import Truth

PLANTS: dict[str, Truth] = {
    "servo": servo.TRUTH,
    "buck": buck.TRUTH,
    "cartpole": cartpole.TRUTH,
    "heater": heater.TRUTH,
    "room": room.TRUTH,
}
