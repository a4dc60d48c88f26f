"""The code that runs in the sandbox. It is sent there as text, so it uses the standard library alone.

`checker` and `observer` are copied into every task as its hidden test. The rest runs only while tasks are
made: `probe` answers the host's requests, with the help of the other modules.
"""
