"""How deep a world is, and which of its parts is at fault."""
