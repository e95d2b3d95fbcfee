"""Scheduled runs. DBOS fires the due times, and `scheduler.py` decides what each one starts."""
