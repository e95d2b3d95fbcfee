"""Telling the person, while a command runs, of the option that it seems to need."""

from ..request import Request

_MOST_PORTS = 3


def hint_at_options(request: Request, ports: set[int], watches_files: bool) -> bool:
    """Returns whether there was something to tell."""
    assert request.on_note
    if unpublished := sorted(ports.difference(request.publish))[:_MOST_PORTS]:
        options = " ".join(f"--publish {port}" for port in unpublished)
        also = "" if request.live else ", which implies --live"
        request.on_note(
            f"it listens on port {', '.join(map(str, unpublished))}, inside the sandbox only. "
            f"To reach it, run it with {options}{also}."
        )
        return True
    if watches_files and not request.live:
        request.on_note("it watches for edits, and will get no word of yours. Run it with --live.")
        return True
    return False
