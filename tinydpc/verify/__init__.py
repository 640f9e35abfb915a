"""Trials, margins and the verdict on a controller; the comparison with others."""
