"""What a sandbox sees of the host: its trees, toolchains and hidden files."""
