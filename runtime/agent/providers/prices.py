"""What a reply cost in US dollars: by the profile, else the server, else the list price."""

import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from ..messages import Usage
from .protocols.adapter import tokens
from .provider import Address


def preload_prices(address: Address) -> None:
    """The list takes half a second to load, which can pass while the server is at work."""
    threading.Thread(target=cost_of, args=(address, Usage(), {}), daemon=True).start()


def cost_of(address: Address, usage: Usage, report: Mapping[str, Any]) -> float:
    """0 if no price is known. `report` is the server's own account of the usage."""
    details = report.get("input_tokens_details") or report.get("prompt_tokens_details")
    stored = tokens(report, "cache_creation_input_tokens") or tokens(details, "cache_write_tokens")
    cached = min(usage.cached_tokens, usage.input_tokens)
    stored = min(stored, usage.input_tokens - cached)
    if price := address.settings.price:
        counts = {"cached": cached, "cache_write": stored, "output": usage.output_tokens}
        counts["input"] = usage.input_tokens - cached - stored
        return sum(n * price.get(kind, price["input"]) for kind, n in counts.items()) / 1e6
    if isinstance(cost := report.get("cost"), int | float) and 0 <= cost < 1e6:  # OpenRouter
        return float(cost)
    if ticks := tokens(report, "cost_in_usd_ticks"):  # xAI
        return ticks / 1e10
    if (url := urlsplit(address.base_url)).scheme == "https":
        import genai_prices  # It is slow to import, and uses no network unless told to.

        used = genai_prices.Usage(
            input_tokens=usage.input_tokens,
            cache_read_tokens=cached,
            cache_write_tokens=stored,
            output_tokens=usage.output_tokens,
        )
        with suppress(LookupError, ValueError):
            where = f"https://{url.hostname}{url.path}"
            return float(
                genai_prices.calc_price(used, address.name, provider_api_url=where).total_price
            )
    return 0.0
