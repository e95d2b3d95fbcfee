"""What an administrator does with a policy: review it, draft it, sign it and roll it out."""
