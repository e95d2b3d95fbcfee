"""Calls that live long. `services.py` has the ones that a model or a program starts by name."""
