"""What a call's result says beside its outcome. No verdict depends on it."""
