"""Which folders of a toolchain's installation are searched for files to hide.

What its publishers ship is public, and is tens of thousands of folders that every call would have
to look at. So the search covers the other folders, where its user keeps settings and keys.
"""

from fumehood.lazy_regex import lazy_regex

INSTALLATION_DEPTH = 12
"""As a mount's `search_depth`, this stands for such a search."""
_NOT_ENTERED = lazy_regex(
    r"python\d[\d.]*t?|(?:.*/)?(?:(?:lib(?:64|exec)?|share)/[^/]+|(?:site|dist)-packages"
    r"|node_modules|include|man|src|pkgs?|test|conda-meta|legal|Cellar|Caskroom|Homebrew|\.git)"
)


def is_published(folder: str) -> bool:
    """`folder` is relative to the installation."""
    return _NOT_ENTERED.fullmatch(folder) is not None
