"""Policy files: read from disk, parsed as YAML, validated, turned into rules, and cached."""
