"""Changes to paths on a built-in list that are harmless, judged by what they mean."""
