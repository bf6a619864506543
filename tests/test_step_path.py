"""A student can follow one stage 3 step through the source in an afternoon."""

import ast
import sys
from collections import defaultdict
from pathlib import Path

import torch.distributed as dist
from models import LanguageModel, language_loss
from oracle import adamw, config
from ranks import on_ranks

import zeroimpl

PACKAGE = Path(zeroimpl.__file__).parent


def lines_on_the_path():
    """By file, the lines of every function that a learnt step enters, with its comments."""
    engine = zeroimpl.ZeroEngine(LanguageModel(), config(3, "bf16"), optimizer=adamw)
    entered = defaultdict(set)

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(str(PACKAGE)):
            entered[Path(frame.f_code.co_filename)].add(frame.f_code.co_firstlineno)

    for step in range(4):
        sys.setprofile(note if step == 3 else None)
        engine.backward(language_loss(engine, dist.get_rank(), step))
        engine.step()
    sys.setprofile(None)

    counts = {}
    for path, starts in entered.items():
        functions = (n for n in ast.walk(ast.parse(path.read_text())) if type(n) is ast.FunctionDef)
        spans = (range([*f.decorator_list, f][0].lineno, f.end_lineno + 2) for f in functions)
        lines = {line for span in spans if span.start in starts for line in span}
        counts[str(path.relative_to(PACKAGE))] = len(lines)
    return counts


@on_ranks(2)
def test_the_path_is_about_3000_lines():
    counts = lines_on_the_path()
    assert {"runtime/saved.py", "runtime/reducer.py", "kernels/update.py"} <= set(counts)
    assert sum(counts.values()) <= 3300, counts
