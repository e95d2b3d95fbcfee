"""What programs use beside conversations: records, secrets, and tools for administrators."""
