"""Runs a server, and ends it with all its children when the run says so on standard input, or is gone.

It is a script of its own, and must lead its process group. Its arguments are the folder of the server's
weights, which it then removes, and the server's command.
"""

import contextlib
import os
import select
import shutil
import signal
import subprocess
import sys

POLL_SECONDS = 0.1
EXIT_SECONDS = 15


def main() -> None:
    folder, *command = sys.argv[1:]
    run = os.getppid()
    server = subprocess.Popen(command, stdin=subprocess.DEVNULL)
    while server.poll() is None:
        is_told, _, _ = select.select([sys.stdin], [], [], POLL_SECONDS)
        if is_told or os.getppid() != run:
            server.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                server.wait(EXIT_SECONDS)
            shutil.rmtree(folder, ignore_errors=True)
            break
    print(f"The server exited with status {server.returncode}.", flush=True)
    os.killpg(os.getpid(), signal.SIGKILL)  # its workers would keep the GPU's memory


if __name__ == "__main__":
    main()
