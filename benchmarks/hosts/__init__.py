"""A run over several hosts, whose links are slow and get cut."""
