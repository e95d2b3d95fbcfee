"""Questions: putting them to a person, and acting on the answers."""
