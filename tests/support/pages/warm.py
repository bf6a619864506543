"""A `python` that starts in 0.1 s and not in 3, because it is a fork of one that has torch.

    bash, the launcher, ... --> bin/python: `client`  --socket-->  `serve`
                                   exit status  <---------------    `_supervise`, a fork of it
                                                                      `_run_python`, a fork of that

The fork gets the client's arguments, variables, directory and open files. Its `sys.executable` is
bin/python, so the ranks that it launches are forks too. It is killed if the client dies.
"""

import atexit
import contextlib
import fcntl
import gc
import importlib
import json
import os
import runpy
import signal
import socket
import sys
import threading

PRELOADED = ("torch", "torch._dynamo", "torch.distributed.run", "zeroimpl.compat.initialize")
COMMANDS = {"python": "", "zeroimpl": "-m zeroimpl", "torchrun": "-m torch.distributed.run"}
MAX_FILES = 128


def client(folder, *words):
    words = words[1:] if words[:1] == ("-u",) else words
    if not words or (words[0].startswith("-") and words[0] not in ("-m", "-c")):
        os.execv(sys.executable, [sys.executable, *words])
    numbers = [n for n in map(int, os.listdir("/dev/fd")) if os.path.lexists(f"/dev/fd/{n}")]
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(f"{folder}/socket")
        socket.send_fds(connection, [b"."], numbers)
        request = json.dumps([numbers, os.getcwd(), dict(os.environ), words])
        connection.sendall(f"{request}\n".encode())
        status = int(connection.recv(16))
    if status < 0:
        with contextlib.suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    sys.exit(status)


def serve(folder):
    """Puts the commands into `folder`, says so, and serves until its standard input ends."""
    import select
    import shlex

    head = shlex.join([sys.executable, "-IS", __file__, "client", folder])
    for name, words in COMMANDS.items():
        with open(f"{folder}/{name}", "w") as file:
            file.write(f'#!/bin/sh\nexec {head} {words} "$@"\n')
        os.chmod(file.name, 0o755)
    sys.executable = f"{folder}/python"
    del sys.path[0]
    for module in PRELOADED:
        importlib.import_module(module)
    gc.freeze()  # or each fork would walk, and so copy, all of torch's objects as it exits
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(f"{folder}/socket")
    listener.listen()
    print("ready", flush=True)
    while sys.stdin not in select.select([sys.stdin, listener], [], [])[0]:
        connection, _ = listener.accept()
        if os.fork() == 0:
            listener.close()
            _supervise(connection)
        connection.close()
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()


def _supervise(connection):
    _, files, *_ = socket.recv_fds(connection, 1, MAX_FILES)
    with connection.makefile() as lines:
        numbers, *request = json.loads(lines.readline())
    if (pid := os.fork()) == 0:
        connection.close()
        _adopt(files, numbers)
        _exit_after(_run_python, *request)

    def kill_when_the_client_dies():
        connection.recv(1)
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)

    for file in files:
        os.close(file)
    threading.Thread(target=kill_when_the_client_dies).start()
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with contextlib.suppress(OSError):
        connection.sendall(str(status).encode())
    os._exit(0)


def _exit_after(function, *arguments):
    """Exit as Python does, but without unloading the modules, which would cost 0.3 s."""
    status = 0
    try:
        function(*arguments)
    except SystemExit as ending:
        status = ending.code or 0
    except BaseException:
        sys.excepthook(*sys.exc_info())
        status = 1
    if not isinstance(status, int):
        print(status, file=sys.stderr)
        status = 1
    threading._shutdown()
    atexit._run_exitfuncs()
    gc.collect()  # closes the files that a script has left open
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def _adopt(files, numbers):
    """Give the received descriptors the numbers that they have in the client."""
    aside = [fcntl.fcntl(file, fcntl.F_DUPFD, max(numbers) + 1) for file in files]
    for file in files:
        os.close(file)
    for file, number in zip(aside, numbers, strict=True):
        os.dup2(file, number)
        os.close(file)


def _run_python(directory, variables, words):
    import tempfile

    os.chdir(directory)
    os.environ.clear()
    os.environ.update(variables)
    tempfile.tempdir = None
    sys.path[:0] = filter(None, variables.get("PYTHONPATH", "").split(os.pathsep))
    sys.modules.pop("sitecustomize", None)  # --as-deepspeed works through one
    if importlib.util.find_spec("sitecustomize"):
        importlib.import_module("sitecustomize")
    if words[0] == "-c":
        sys.path.insert(0, "")
        sys.argv = ["-c", *words[2:]]
        exec(words[1], {"__name__": "__main__"})
    elif words[0] == "-m":
        sys.path.insert(0, directory)
        sys.argv = words[1:]
        sys.modules.pop(words[1], None)  # runpy warns of a module that is already there
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        sys.path.insert(0, os.path.dirname(os.path.abspath(words[0])))
        sys.argv = words
        runpy.run_path(words[0], run_name="__main__")


if __name__ == "__main__":
    {"client": client, "serve": serve}[sys.argv[1]](*sys.argv[2:])
