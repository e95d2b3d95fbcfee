"""fumehood's own requests, for which no policy is asked: to a webhook, or for a signed policy."""

import urllib.request
from http.client import HTTPResponse
from typing import Any
from urllib.parse import urlsplit


class _SafeRedirects(urllib.request.HTTPRedirectHandler):
    """Never from TLS to anything else, and never for a POST, which would arrive as a GET."""

    def redirect_request(self, request: urllib.request.Request, *more: Any) -> Any:
        follows = request.data is None and more[-1].lower().startswith("https://")
        return super().redirect_request(request, *more) if follows else None


def opened(url: str, seconds: float, json: bytes | None = None) -> HTTPResponse:
    """A GET, or a POST of `json`. Any status but success raises an `OSError`."""
    is_local = urlsplit(url).hostname in ("localhost", "127.0.0.1", "::1")
    proxies = urllib.request.ProxyHandler({} if is_local else None)
    headers = {"User-Agent": "fumehood"} | ({"Content-Type": "application/json"} if json else {})
    opener = urllib.request.build_opener(proxies, _SafeRedirects)
    response: HTTPResponse = opener.open(urllib.request.Request(url, json, headers), None, seconds)
    return response
