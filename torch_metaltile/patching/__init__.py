"""Puts the ops into a model. docs/models.md describes what is fused, and when."""

from .install import patch, unpatch
from .report import Report
from .trial import PatchWarning

__all__ = ["PatchWarning", "Report", "patch", "unpatch"]
