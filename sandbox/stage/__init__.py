"""Where a call's writes go, an overlay or a mirror, and how they become changes."""
