"""Processes that run a user's environment or reward functions, apart from the training process.

A worker gives the user's code a main thread, and can be killed if that code hangs.

In the training process, `host` keeps one episode's instance alive in some worker, and `worker` manages one
process. Within a worker, `server` takes requests, `call` runs one, and `channel` leads back. Both sides use
`messages`, `fingerprint` and `thread_errors`.
"""
