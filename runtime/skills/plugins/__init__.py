"""Reading plugins, as data."""
