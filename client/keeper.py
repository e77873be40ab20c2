"""Keeps the embedded server up for as long as any command uses it, however those commands end.

Run as a script: `keeper.py USERS_FILE ALIVE_FD COMMAND...`. Each user holds a shared lock on USERS_FILE.
The lock on ALIVE_FD is held until the server has gone.
"""

import fcntl
import subprocess
import sys
import time
from typing import IO


def try_lock(file: IO[bytes], mode: int) -> bool:
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def main(users_file: str, alive_fd: str, *command: str) -> None:
    with open(users_file, "ab") as users:
        while True:
            started, server = time.monotonic(), subprocess.Popen(command, pass_fds=[int(alive_fd)])
            while server.poll() is None:
                if try_lock(users, fcntl.LOCK_EX):
                    # Every commit is already in SQLite's log, and an orderly stop takes seconds.
                    server.kill()
                    server.wait()
                    return
                time.sleep(0.02)
            if server.returncode > 0 and time.monotonic() - started < 10:
                return


if __name__ == "__main__":
    main(*sys.argv[1:])
