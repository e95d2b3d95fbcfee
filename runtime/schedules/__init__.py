"""Work that begins by the clock. DBOS keeps the time; `timetable.py` has the rules around it."""
