"""Score calibration, score fusion and open-set posteriors.

A score matrix has one row for each probe and one column for each enrolled subject. A higher score
means a better match, and NaN marks a missing score.
"""

from mmcore.fusion.calibration import Calibration
from mmcore.fusion.combination import combine, fuse
from mmcore.fusion.posterior import posteriors

__all__ = ["Calibration", "combine", "fuse", "posteriors"]
