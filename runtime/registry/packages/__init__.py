"""A skill's own packages: which it declares, where they come from, and building them confined.

A package is written `pip:REQUIREMENT` or `npm:NAME@RANGE`.
"""
