"""The built-in environments. docs/environments.md describes each."""
