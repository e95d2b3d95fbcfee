"""Schemes that a swap in a header cannot serve: OAuth's token requests, and AWS signatures."""
