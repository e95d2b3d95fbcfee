"""Installed skills and plugins: their database, their content and their package environments."""
