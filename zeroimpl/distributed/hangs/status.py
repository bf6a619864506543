"""What a rank says about itself in a roll call, read from its own stack."""

import enum
import gc
import os
import sys
import threading
import traceback
from types import FrameType
from typing import NamedTuple

_LONGEST_EXCEPTION = 300
_NEVER_THE_USERS = sys.stdlib_module_names | {"torch", "zeroimpl"}
_COLLECTIVES = "torch.distributed.distributed_c10d"
_WALKING = threading.Lock()
_RUNNING_A_MODEL = ("torch.nn.modules.module", "torch.autograd.graph")


class RankState(enum.IntEnum):
    """Where a rank stands. The lower the number, the likelier that it holds the others up."""

    CUT_OFF = 0
    """Silent, with its whole node."""
    SILENT = 1
    RAISED = 2
    EXITED = 3
    IN_COLLECTIVE = 4
    """In a collective of the user's."""
    BUSY = 5
    WAITING = 6
    GAVE_UP = 7
    """It was waiting, and is about to raise `PeerError`."""


class Status(NamedTuple):
    """Ranks that are in the same place have equal statuses."""

    state: RankState
    what: str = ""
    """What the rank waits for, the function that it is in, or the exception that ended it."""
    place: str = ""
    """The file and line in the user's code."""
    in_model: bool = False
    """Inside a forward or a backward."""
    touching: bool = False
    """Using a released weight directly."""


def of_waiting(state: RankState, what: str, threads: list[int]) -> Status:
    stack = _stack(threads)
    touching = any(frame.f_code.co_name == "__torch_function__" for frame, _ in stack)
    return Status(state, what, _place(stack), _in_model(stack), touching)


def of_running(thread: int) -> Status:
    stack = _stack([thread])
    for frame, _ in reversed(stack):
        if _module(frame) == _COLLECTIVES:
            name = f"torch.distributed.{frame.f_code.co_name}"
            return Status(RankState.IN_COLLECTIVE, name, _place(stack), _in_model(stack))
    return Status(RankState.BUSY, "", _place(stack), _in_model(stack))


def is_destroying_the_world(thread: int) -> bool:
    """Tell whether a thread is in `destroy_process_group`, for the default group."""
    for frame, _ in _stack([thread]):
        if frame.f_code.co_name == "destroy_process_group" and _module(frame) == _COLLECTIVES:
            group = frame.f_locals.get("group")
            return group is None or group is frame.f_globals["GroupMember"].WORLD
    return False


def of_exiting() -> Status:
    """At exit, Python has left the exception that ended the program in `sys.last_value`."""
    error: BaseException | None = getattr(sys, "last_value", None)
    return Status(RankState.EXITED) if error is None else of_raising(error)


def of_raising(error: BaseException) -> Status:
    first_line = str(error).strip().partition("\n")[0][:_LONGEST_EXCEPTION]
    what = f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__
    return Status(
        RankState.RAISED, what, _place(list(traceback.walk_tb(error.__traceback__))[::-1])
    )


_Stack = list[tuple[FrameType, int]]
"""Frames with their line numbers, innermost first."""


def _stack(threads: list[int]) -> _Stack:
    """Join the threads' stacks: on a GPU, autograd's thread works for the one that called it.

    Python 3.11 can crash if it collects garbage while it looks at another thread's frames.
    """
    with _WALKING:
        collects = gc.isenabled()
        gc.disable()
        try:
            tops = sys._current_frames()
            return [
                entry
                for thread in dict.fromkeys(threads)
                if thread in tops
                for entry in traceback.walk_stack(tops[thread])
            ]
        finally:
            if collects:
                gc.enable()


def _place(stack: _Stack) -> str:
    """Find the innermost line of the user's own, or else of a library that the user called."""
    lines = [
        (frame.f_code.co_filename, line)
        for frame, line in stack
        if _module(frame).partition(".")[0] not in _NEVER_THE_USERS
    ]
    own = [(file, line) for file, line in lines if f"-packages{os.sep}" not in file]
    for file, line in own or lines:
        return f"{os.path.basename(file)}:{line}"
    return ""


def _in_model(stack: _Stack) -> bool:
    return any(_module(frame) in _RUNNING_A_MODEL for frame, _ in stack)


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
