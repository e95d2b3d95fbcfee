"""Services: commands such as dev servers, which keep running in a sandbox between calls."""
