"""What a skill seems to need, and what looks wrong. The scan advises; the sandbox enforces."""

from .draft import draft_policy
from .finding import Finding, Scan
from .scanner import scan_folder

__all__ = ["Finding", "Scan", "draft_policy", "scan_folder"]
