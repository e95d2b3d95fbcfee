"""Parsing a plugin's files. Nothing here runs any of them."""
