"""Files, programs and git on the host. Nothing here knows of calls."""
