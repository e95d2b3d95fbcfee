"""Policy administration: review, draft, sign and roll out a policy."""
