"""Commands for policy, trust, secrets, the audit log and diagnostics."""
