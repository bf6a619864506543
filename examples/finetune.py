"""Fine-tune distilgpt2 on Python's own documentation, sharded at ZeRO stage 3.

    zeroimpl run --nproc-per-node 2 examples/finetune.py [--offload cpu|nvme]

It runs on the GPUs if there are any, which the ranks share if there are too few.
With no model hub in reach and nothing cached, a small byte-level model is trained from scratch.
"""

import argparse
import os
import resource
import sys
import time
from typing import Any

import torch
import torch.distributed as dist
from finetune_data import Recipe, load_recipe, load_text
from tqdm import tqdm

import zeroimpl
from zeroimpl.testing import share_gpus

PROMPT = 'The "for" statement is used to'


def train(engine: zeroimpl.ZeroEngine, tokens: torch.Tensor, recipe: Recipe, steps: int) -> float:
    """Train on random windows of the text, different on each rank. Returns tokens a second."""
    windows = tokens.unfold(0, recipe.context, 1)
    generator = torch.Generator().manual_seed(engine.global_rank)
    engine.train()
    start = time.perf_counter()
    with tqdm(range(steps), "Training", unit="step", disable=engine.global_rank != 0) as bar:
        for _ in bar:
            rows = torch.randint(len(windows), (recipe.batch_size,), generator=generator)
            batch = windows[rows].to(engine.device)

            loss = engine(input_ids=batch, labels=batch, use_cache=False).loss
            engine.backward(loss)
            engine.step()

            bar.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
    seen = steps * engine.world_size * recipe.batch_size * recipe.context
    return seen / (time.perf_counter() - start)


@torch.no_grad()
def held_out_loss(engine: zeroimpl.ZeroEngine, tokens: torch.Tensor, recipe: Recipe) -> float:
    """The mean loss on evenly spaced windows, which the ranks share out."""
    windows = tokens.unfold(0, recipe.context, 1)
    rows = torch.linspace(0, len(windows) - 1, 8 * recipe.batch_size * engine.world_size).long()
    mine = windows[rows[engine.global_rank :: engine.world_size]].to(engine.device)
    losses = [
        engine(input_ids=batch, labels=batch, use_cache=False).loss.item()
        for batch in mine.split(recipe.batch_size)
    ]
    return sum(from_all_ranks(sum(losses) / len(losses))) / engine.world_size


def sample(engine: zeroimpl.ZeroEngine, recipe: Recipe) -> str:
    """Continue the prompt. Every rank takes part, since each holds a shard of every weight."""
    prompt = torch.tensor([recipe.encode(PROMPT)], device=engine.device)
    torch.manual_seed(0)
    ids = engine.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        min_new_tokens=recipe.sample_tokens,
        max_new_tokens=recipe.sample_tokens,
        do_sample=True,
        temperature=0.7,
    )
    text = " ".join(recipe.decode(ids[0].tolist()).split())
    return "".join(filter(str.isprintable, text))


def assess(when: str, engine: zeroimpl.ZeroEngine, tokens: torch.Tensor, recipe: Recipe) -> float:
    engine.eval()
    loss = held_out_loss(engine, tokens, recipe)
    say(f"\n{when}: held-out loss {loss:.3f}\n  {sample(engine, recipe)}\n")
    return loss


def report_memory(engine: zeroimpl.ZeroEngine) -> None:
    memory = engine.memory()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak *= 1 if sys.platform == "darwin" else 1024
    places = {"on the host": memory.on_host, "on disk": memory.on_disk}
    offloaded = "".join(f" ({mib(size)} {place})" for place, size in places.items() if size)
    line = (
        f"Rank {engine.global_rank}: {mib(memory.model_state)} of model state{offloaded}, "
        f"{mib(memory.buffers + memory.staging)} of buffers, "
        f"{mib(peak)} at peak for the whole process"
    )
    say("\n".join(from_all_ranks(line)))
    # An fp32 weight, its gradient and Adam's two moments take 16 bytes.
    unsharded = 16 * sum(parameter.numel() for parameter in engine.module.parameters())
    say(f"Unsharded, every rank would hold {mib(unsharded)} of model state.")


def join_ranks(backend: str) -> None:
    """The engine would make the group itself, but the ranks must first agree on a model."""
    if backend == "nccl" and int(os.environ["LOCAL_WORLD_SIZE"]) > torch.cuda.device_count():
        share_gpus()
    dist.init_process_group("cpu:gloo,cuda:nccl" if backend == "nccl" else "gloo")


def from_all_ranks(value: Any) -> list[Any]:
    if not dist.is_initialized():
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def say(text: str) -> None:
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(text, flush=True)


def mib(size: int) -> str:
    return f"{size / 2**20:,.0f} MiB"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, help="training steps (default: a minute's on a CPU)")
    parser.add_argument(
        "--offload",
        choices=["none", "cpu", "nvme"],
        default="none",
        help="keep weights, gradients and optimizer state in host memory or in swap files",
    )
    parser.add_argument("--nvme-path", default=".", help="the directory of the swap files")
    parser.add_argument(
        "--backend", choices=["nccl", "gloo"], help="default: nccl on GPUs, and otherwise gloo"
    )
    args = parser.parse_args()
    if args.steps is not None and args.steps < 1:
        parser.error("--steps must be at least 1")
    if args.backend == "nccl" and not torch.cuda.is_available():
        parser.error("--backend nccl needs a GPU, and torch finds none")
    backend = args.backend or ("nccl" if torch.cuda.is_available() else "gloo")

    if dist.is_torchelastic_launched():
        join_ranks(backend)
    elif args.backend:
        parser.error("--backend connects the ranks that `zeroimpl run` starts; start it that way")
    model, recipe = load_recipe(say)
    training, held_out = (torch.tensor(recipe.encode(text)) for text in load_text())

    store = {"device": args.offload, "nvme_path": args.nvme_path}
    config = {
        "zero_optimization": {
            "stage": 3,
            "offload_optimizer": store,
            "offload_param": {**store, "max_in_cpu": 0},
        },
        "optimizer": {"type": "AdamW", "params": {"lr": recipe.lr, "weight_decay": 0.01}},
        "gradient_clipping": 1.0,
    }
    engine = zeroimpl.ZeroEngine(model, config)
    where = torch.cuda.get_device_name() if engine.device.type == "cuda" else "the CPU"
    say(f"Ranks: {engine.world_size} on {where}, over {backend}")
    say(f"Text: {len(training):,} tokens to train on, {len(held_out):,} held out\n\n{engine.plan}")

    before = assess("Before", engine, held_out, recipe)
    speed = train(engine, training, recipe, args.steps or recipe.steps)
    after = assess("After", engine, held_out, recipe)

    say(f"Speed: {speed:,.0f} tokens/s over all ranks")
    report_memory(engine)
    improved = after < before
    if not improved:
        say("Training failed: the held-out loss did not fall.")

    engine.destroy()
    if dist.is_initialized():
        dist.destroy_process_group()
    return 0 if improved else 1


if __name__ == "__main__":
    sys.exit(main())
