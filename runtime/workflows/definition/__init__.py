"""The workflow file: its schema, its expressions and its parser."""
