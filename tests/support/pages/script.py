"""The ranks' side: a page's `python` blocks, run one after another as one script."""

import contextlib
import io
import os
import sys
import types

_script = None


def begin():
    global _script
    _script = types.ModuleType("__main__")


def execute(block, folder, around):
    """Return what the block printed. Tracebacks show the page and its lines."""
    code = compile("\n" * block.line + block.text, str(block.page), "exec", dont_inherit=True)
    with contextlib.ExitStack() as stack:
        stack.enter_context(_inside(folder))
        output = stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        if around:
            stack.enter_context(contextlib.contextmanager(around)(_script))
        exec(code, vars(_script))
    return output.getvalue()


@contextlib.contextmanager
def _inside(folder):
    before = os.getcwd()
    os.chdir(folder)
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        os.chdir(before)
