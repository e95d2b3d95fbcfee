"""Named sets of hosts, written as `set:NAME` where a `net` pattern goes."""

HOST_SETS = {
    "pypi": ("pypi.org", "files.pythonhosted.org"),
    "npm": ("registry.npmjs.org", "registry.yarnpkg.com"),
    "crates": ("crates.io", "index.crates.io", "static.crates.io"),
    "go": ("proxy.golang.org", "sum.golang.org"),
    "rubygems": ("rubygems.org", "index.rubygems.org"),
    "github": (
        *("github.com", "api.github.com", "codeload.github.com", "uploads.github.com"),
        *("raw.githubusercontent.com", "objects.githubusercontent.com"),
        "release-assets.githubusercontent.com",
    ),
}
