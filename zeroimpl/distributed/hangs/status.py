"""What a rank reports about itself in a hang diagnosis, read from its own Python stack."""

import enum
import gc
import os
import sys
import threading
import traceback
from itertools import takewhile
from types import FrameType
from typing import NamedTuple

_MAX_EXCEPTION_CHARS = 300
_NOT_USER_CODE = sys.stdlib_module_names | {"torch", "zeroimpl"}
_COLLECTIVES = "torch.distributed.distributed_c10d"
_TREE = "zeroimpl.distributed.tree"
_FENCE = "zeroimpl.schedule.auto_fence"
_NEED_EVERY_RANK = ("barrier", "all_reduce", "all_gather", "all_gather_into_tensor")
"""The collectives that end on all ranks of their group at about the same time."""
_STACK_LOCK = threading.Lock()
_FORWARD_OR_BACKWARD = ("torch.nn.modules.module", "torch.autograd.graph")


class RankState(enum.IntEnum):
    """What a rank is doing. The lower the value, the likelier it is to be the cause of a hang."""

    UNREACHABLE = 0
    """Neither this rank nor any other on its node has answered."""
    SILENT = 1
    """It has not answered."""
    RAISED = 2
    EXITED = 3
    IN_COLLECTIVE = 4
    """It is in one of the script's own `torch.distributed` calls."""
    BUSY = 5
    """It is running, and not waiting for any peer."""
    WAITING = 6
    """It is waiting for a peer inside zeroimpl."""
    GAVE_UP = 7
    """It was waiting, and is about to raise `PeerError`."""


class Status(NamedTuple):
    """One rank's answer. Ranks in the same place have equal statuses, and share a report's line."""

    state: RankState
    what: str = ""
    """What the rank waits for, the function that it is in, or the exception that ended it."""
    place: str = ""
    """The file and line in the user's code."""
    in_model: bool = False
    """Whether it is inside a forward or a backward."""
    on_demand: bool = False
    """Whether it is gathering a weight on demand, for a use outside the weight's module."""
    needs_all: bool = False
    """Whether it is in a vote or a collective that cannot end before its peers come to it."""


RanksByStatus = dict[Status, list[int]]
"""The result of a hang diagnosis: the global ranks that have each status, in ascending order."""


def of_waiting(state: RankState, what: str, threads: list[int]) -> Status:
    """Return the status of a rank that is waiting inside zeroimpl for `what`."""
    stack = _stack(threads)
    on_demand = any(frame.f_code.co_name == "__torch_function__" for frame, _ in stack)
    in_vote = any(_module(frame) == _TREE for frame, _ in stack)  # a transfer may just be slow
    return Status(state, what, _place(stack), _in_model(stack), on_demand, in_vote)


def of_running(thread: int) -> Status:
    """Return the status of a rank that is not waiting inside zeroimpl."""
    stack = _stack([thread])
    for frame, _ in reversed(_inside_fence(stack)):
        if _module(frame) == _COLLECTIVES:
            name = f"torch.distributed.{frame.f_code.co_name}"
            found = Status(RankState.IN_COLLECTIVE, name, _place(stack), _in_model(stack))
            needs_all = frame.f_code.co_name in _NEED_EVERY_RANK and _is_for_default_group(frame)
            return found._replace(needs_all=needs_all)
    return Status(RankState.BUSY, "", _place(stack), _in_model(stack))


def is_destroying_default_group(thread: int) -> bool:
    """Tell whether a thread is in `destroy_process_group`, for the default group."""
    for frame, _ in _inside_fence(_stack([thread])):
        if frame.f_code.co_name == "destroy_process_group" and _module(frame) == _COLLECTIVES:
            return _is_for_default_group(frame)
    return False


def _is_for_default_group(frame: FrameType) -> bool:
    group = frame.f_locals.get("group")
    return group is None or group is frame.f_globals["GroupMember"].WORLD


def is_deadlock(statuses: RanksByStatus) -> bool:
    """Tell whether some ranks wait in a vote, and all others in a collective for those."""
    others = [status for status in statuses if status.state is not RankState.WAITING]
    return 0 < len(others) < len(statuses) and all(status.needs_all for status in statuses)


def of_exiting() -> Status:
    """Return the status at exit. If an exception ended the program, it is in `sys.last_value`."""
    error: BaseException | None = getattr(sys, "last_value", None)
    return Status(RankState.EXITED) if error is None else of_raising(error)


def of_raising(error: BaseException) -> Status:
    first_line = str(error).strip().partition("\n")[0][:_MAX_EXCEPTION_CHARS]
    what = f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__
    stack = list(traceback.walk_tb(error.__traceback__))[::-1]
    return Status(RankState.RAISED, what, _place(stack))


_Stack = list[tuple[FrameType, int]]
"""Frames with their line numbers, innermost first."""


def _stack(threads: list[int]) -> _Stack:
    """Concatenate the stacks of `threads`. On a GPU, backward runs on a thread of autograd's.

    Garbage collection is off meanwhile, because Python 3.11 can crash if it collects while it reads
    another thread's frames.
    """
    with _STACK_LOCK:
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


def _inside_fence(stack: _Stack) -> _Stack:
    """Cut a stack at an automatic fence, since the collective that led there has not begun."""
    return list(takewhile(lambda entry: _module(entry[0]) != _FENCE, stack))


def _place(stack: _Stack) -> str:
    """Return the innermost line of the user's own code, or else of a library that it called."""
    lines = [
        (frame.f_code.co_filename, line)
        for frame, line in stack
        if _module(frame).partition(".")[0] not in _NOT_USER_CODE
    ]
    own = [(file, line) for file, line in lines if f"-packages{os.sep}" not in file]
    for file, line in own or lines:
        return f"{os.path.basename(file)}:{line}"
    return ""


def _in_model(stack: _Stack) -> bool:
    return any(_module(frame) in _FORWARD_OR_BACKWARD for frame, _ in stack)


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
