def count(text):
    """Words are separated by spaces and commas."""
    return len(text.replace(",", " ").split())
