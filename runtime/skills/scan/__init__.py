"""Static scan of a skill for its needs and for suspicious content. The scan is only advisory."""

from .finding import Finding, Scan
from .needs import draft_policy
from .scanner import scan_folder
