"""The Python API apart from conversations: records, secrets, trust, policy tools and doctor."""
