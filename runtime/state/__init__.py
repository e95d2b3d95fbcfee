"""The state folder: its databases, the audit log and the policy files."""
