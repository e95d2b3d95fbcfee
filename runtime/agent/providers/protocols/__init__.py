"""How each protocol encodes a request, and decodes its reply. Nothing here does I/O."""
