"""vLLM and SGLang as samplers of the policy."""
