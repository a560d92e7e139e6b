"""Audit any model for shortcuts, and write the page."""

from cvljax.audit._model import audit_model
from cvljax.report._audit import Audit

__all__ = ["Audit", "audit_model"]
