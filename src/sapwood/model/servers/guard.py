"""Runs a server, and ends it with all its children when standard input closes, as it does if a run is killed.

It is a script of its own, and must lead its process group. Its arguments are the server's command.
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading

EXIT_SECONDS = 15


def main() -> None:
    server = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL)

    def stop_when_input_closes() -> None:
        sys.stdin.buffer.read()
        server.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            server.wait(EXIT_SECONDS)
        os.killpg(os.getpid(), signal.SIGKILL)

    threading.Thread(target=stop_when_input_closes, daemon=True).start()
    print(f"The server exited with status {server.wait()}.", flush=True)
    os.killpg(os.getpid(), signal.SIGKILL)  # its workers would keep the GPU's memory


if __name__ == "__main__":
    main()
