"""The job of examples/gsm8k, trained by Sapwood and by TRL and scored by one evaluator."""
