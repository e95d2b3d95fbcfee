"""The gate, and all that calls it. Programs import what they need from `fumehood` itself."""
