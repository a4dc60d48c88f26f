"""What runs in the sandbox. It is sent there as text, so it uses the standard library alone."""
