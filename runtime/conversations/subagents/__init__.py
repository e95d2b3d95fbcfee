"""Subagents: loops beside their parent's. `gate/authority.py` keeps them within its rights."""
