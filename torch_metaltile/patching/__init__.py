"""Puts the ops into a model. docs/models.md says what is fused, and docs/architecture.md how."""

from . import migration
from .admit.ledger import PatchWarning
from .classes import rebuild
from .install import patch, unpatch
from .report import Report

__all__ = ["PatchWarning", "Report", "patch", "rebuild", "unpatch"]

migration.register()
