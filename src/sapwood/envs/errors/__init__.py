"""Whose fault an exception is: the model's, a tool's, the verifier's or a service's."""
