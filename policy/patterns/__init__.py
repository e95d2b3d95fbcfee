"""Matching the patterns of rules against paths, hosts, commands and names."""
