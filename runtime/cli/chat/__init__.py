"""The interactive chat, and commands for conversations, subagents, profiles and memory."""
