"""Enrollment, calibration and decisions, on top of the back ends."""
