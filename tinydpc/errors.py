"""The two ways in which a command fails. Each message names the cause and, if known, the cure."""


class InputError(Exception):
    """What the user gave cannot be used. Exit status 2."""


class JobError(Exception):
    """The job ran and failed: divergence, failed verification, a board fault. Exit status 1."""
