"""The user's settings for pip, uv, npm, cargo, Maven and Go, as a sandbox is shown them."""
