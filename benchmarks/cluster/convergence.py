"""What compression and ZenFlow cost in held-out loss: a small GPT on Python's own prose.

Every row trains the same model on the same batches, on 4 CPU ranks. A row's baseline always runs.
"""

import argparse
import ast
import math
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.harness import command, report
from benchmarks.harness.launch import Job, Rig, RunFailed, run_ranks
from zeroimpl import ZeroEngine

RANKS, SEQUENCES, CONTEXT = 4, 8, 64
WIDTH, LAYERS, HEADS = 96, 2, 4
STEPS = 600
HELD_OUT_BATCH = 128


@dataclass(frozen=True)
class Row:
    optimizer: str
    lr: float
    baseline: str | None = None
    params: dict[str, Any] = field(default_factory=dict)
    zero: dict[str, Any] = field(default_factory=dict)


def warm_up(steps: int) -> int:
    """The steps in which the learning rate rises, and the compressed optimizers are exact."""
    return steps * 15 // 100


def rows(steps: int) -> dict[str, Row]:
    adam, lamb = 3e-3, 5e-2  # chosen for the baselines, which can stall at twice these rates
    frozen = {"freeze_step": warm_up(steps)}
    zero_one = {
        "var_freeze_step": steps // 2,
        "local_step_scaler": steps // 6,
        "local_step_clipper": 16,
    }
    stage_3 = {"stage": 3, "param_persistence_threshold": 0}  # or so small a model stays gathered
    zeropp = stage_3 | {
        "zero_quantized_weights": True,
        "zero_quantized_gradients": True,
        "zero_hpz_partition_size": 2,
    }
    feedback = {"zeropp_loco_param": {"err_beta": 0.8}}
    rule = {"topk_ratio": 0.1, "update_interval": 4, "select_strategy": "step"}
    rule["select_interval"] = max(1, steps // 6)

    def zenflow(**keys: Any) -> Row:
        zero = {"stage": 2, "offload_optimizer": {"device": "cpu"}, "zenflow": rule | keys}
        return Row("Adam", adam, "adam", zero=zero)

    return {
        "adam": Row("Adam", adam),
        "zenflow": zenflow(),
        "zenflow-warm-up": zenflow(full_warm_up_rounds=warm_up(steps)),
        "zenflow-overlap": zenflow(overlap_step=True),
        "1-bit-adam": Row("OneBitAdam", adam, "adam", frozen),
        "0/1-adam": Row("ZeroOneAdam", adam, "adam", zero_one),
        "lamb": Row("Lamb", lamb),
        "1-bit-lamb": Row("OneBitLamb", lamb, "lamb", frozen),
        "stage-3": Row("Adam", adam, zero=stage_3),
        "zero++": Row("Adam", adam, "stage-3", zero=zeropp),
        "zero++-loco": Row("Adam", adam, "stage-3", zero=zeropp | feedback),
    }


def config(row: Row) -> dict[str, Any]:
    params = {"lr": row.lr, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}
    return {
        "optimizer": {"type": row.optimizer, "params": params | row.params},
        "gradient_clipping": 1.0,
        "zero_optimization": {"stage": 0, **row.zero},
        **({"zeroimpl": {"ranks_per_node": 2}} if row.zero.get("stage") == 3 else {}),
    }


# The text


def documents() -> Iterator[str]:
    """The language reference, and the docstrings of the standard library's top-level modules."""
    yield from (topics[name] for name in sorted(topics))
    documented = (ast.Module, ast.ClassDef, ast.FunctionDef)
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        nodes = (n for n in ast.walk(ast.parse(path.read_bytes())) if isinstance(n, documented))
        yield "\n\n".join(filter(None, map(ast.get_docstring, nodes)))


def load_text() -> tuple[Tensor, Tensor]:
    """Return the bytes to train on, and those of every tenth document, which are held out."""

    def paragraphs(texts: list[str]) -> dict[str, None]:
        return dict.fromkeys(" ".join(p.split()) for text in texts for p in text.split("\n\n"))

    texts = list(documents())
    held_out = paragraphs(texts[::10])
    training = [paragraph for paragraph in paragraphs(texts) if paragraph not in held_out]
    first, second = (torch.tensor(list("\n".join(p).encode())) for p in (training, held_out))
    return first, second


# The model


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm_1, self.norm_2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm_1(x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm_2(x))))


class GPT(nn.Module):
    """GPT-2's architecture, on bytes."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256, bias=False)
        self.head.weight = self.tokens.weight
        for matrix in (param for param in self.parameters() if param.dim() == 2):
            nn.init.normal_(matrix, std=0.02)

    def forward(self, text: Tensor) -> Tensor:
        x = self.tokens(text[:, :-1]) + self.positions(torch.arange(CONTEXT))
        logits = self.head(self.norm(self.blocks(x)))
        return F.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())


# One rank


def train(name: str, text_file: str, steps: int, seed: int) -> dict[str, float]:
    row, (training, held_out) = rows(steps)[name], torch.load(text_file)

    def rate(step: int) -> float:
        """A linear warm-up, and then a cosine decay to a tenth."""
        done = (step - warm_up(steps)) / (steps - warm_up(steps))
        return (step + 1) / warm_up(steps) if done < 0 else 0.55 + 0.45 * math.cos(math.pi * done)

    torch.manual_seed(seed)
    engine = ZeroEngine(
        GPT(), config(row), lr_scheduler=lambda o: torch.optim.lr_scheduler.LambdaLR(o, rate)
    )
    windows, generator = training.unfold(0, CONTEXT + 1, 1), torch.Generator().manual_seed(seed)
    starts = torch.randint(len(windows), (steps, RANKS, SEQUENCES), generator=generator)

    def run(span: slice) -> tuple[float, float, float]:
        """Return the held-out loss afterwards, and the bytes a step: all, and between nodes."""
        before = sent(engine)
        for batch in starts[span, dist.get_rank()]:
            engine.backward(engine(windows[batch]))
            engine.step()
        total, between = ((sent(engine) - before) / len(starts[span])).tolist()
        return evaluate(engine, held_out), total, between

    early, _, _ = run(slice(warm_up(steps)))
    loss, total, between = run(slice(warm_up(steps), None))
    return {"early": early, "loss": loss, "bytes": total, "internode": between}


def sent(engine: ZeroEngine) -> Tensor:
    stats = engine.stats()
    total = stats.gather_bytes + stats.reduce_bytes + stats.optimizer_bytes
    return torch.tensor([total, stats.internode_bytes], dtype=torch.float64)


@torch.no_grad()
def evaluate(engine: ZeroEngine, text: Tensor) -> float:
    """Use the weights that one would export, in a plain model."""
    with torch.random.fork_rng():
        model = GPT()
    model.load_state_dict(engine.full_state_dict())
    windows = text.unfold(0, CONTEXT + 1, CONTEXT)
    mine = windows[dist.get_rank() :: RANKS].split(HELD_OUT_BATCH)
    total = sum(model(batch) * len(batch) for batch in mine) / len(windows)
    dist.all_reduce(total)
    return float(total)


# The report


def cells(name: str, result: dict[str, float], baseline: dict[str, float]) -> dict[str, str]:
    row = {"Row": name, "Loss at warm-up": f"{result['early']:.4f}"}
    for key, heading, style in (
        ("loss", "Loss", ".4f"),
        ("bytes", "Bytes a step", ",.0f"),
        ("internode", "Between nodes", ",.0f"),
    ):
        known = baseline[key] != 0
        row[heading] = f"{result[key]:{style}}" if known else "-"
        row[f"{heading}, ratio"] = f"{result[key] / baseline[key]:.4f}" if known else "-"
    return row


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = command.parser("convergence", __doc__)
    known = rows(STEPS)
    parser.add_argument(
        "--rows",
        nargs="+",
        choices=known,
        default=list(known),
        metavar="NAME",
        help="the rows to run, out of %(choices)s",
    )
    parser.add_argument("--steps", type=int, default=STEPS, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="of the weights and the batches")
    command.add_common(parser)
    args = parser.parse_args(argv)
    if args.steps < 10:
        parser.error("--steps must be at least 10, to leave room for a warm-up")
    wanted = {*args.rows, *(known[name].baseline for name in args.rows)}
    args.rows = [name for name in known if name in wanted]
    return args


def main(argv: list[str] | None = None) -> int:
    args, text = parse(argv), load_text()
    results, errors, table = {}, [], []
    with tempfile.NamedTemporaryFile() as file:
        torch.save(text, file.name)
        for name in args.rows:
            command.progress(f"{name} ...")
            job = Job(f"{__name__}:train", [name, file.name, args.steps, args.seed])
            try:
                results[name] = run_ranks(job, args.timeout, Rig(ranks=RANKS))[0]
            except RunFailed as error:
                errors.append(f"{name} failed: {error}")
                break
            baseline = rows(args.steps)[name].baseline or name
            table.append(cells(name, results[name], results[baseline]))
    parameters = sum(param.numel() for param in GPT().parameters())
    setting = (
        f"{parameters:,} parameters, fp32, {RANKS} ranks of {SEQUENCES} x {CONTEXT} bytes, "
        f"{args.steps} steps of which {warm_up(args.steps)} warm up, seed {args.seed}.\n"
        f"Python {sys.version.split()[0]}'s text: {len(text[0]):,} bytes to train on, and "
        f"{len(text[1]):,} held out.\n"
        "Losses are held out, in nats a byte. Bytes are rank 0's, after the warm-up."
    )
    record = {"kind": "convergence", "setting": setting, "errors": errors, "rows": results}
    command.publish(args, [setting, report.table(table)], ["zeroimpl"], record)
    return command.status(errors)
