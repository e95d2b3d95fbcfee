"""Static scan of a skill for its needs and for suspicious content. The scan is only advisory."""

from .draft import draft_policy
from .finding import Finding, Scan
from .scanner import scan_folder

__all__ = ["Finding", "Scan", "draft_policy", "scan_folder"]
