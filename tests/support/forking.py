"""Calling a function in a forked child."""

import os
import sys
import traceback


def in_child(function):
    """Run a function in a fork, and fail if it raises, crashes, or has a finalizer that raises."""
    if not (pid := os.fork()):
        try:
            sys.unraisablehook = lambda _: os._exit(2)
            function()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 0
