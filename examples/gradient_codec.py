"""A gradient codec that keeps the largest eighth. Run: python examples/gradient_codec.py"""

import torch
import torch.distributed as dist
from torch import nn

from zeroimpl import ZeroEngine
from zeroimpl.extend import Codec, Extensions
from zeroimpl.testing import run


class TopK(Codec):
    block, kept = 256, 32

    def encode(self, blocks):
        places = blocks.abs().topk(self.kept).indices
        values = blocks.gather(1, places).bfloat16()
        return torch.cat([values.view(torch.uint8), places.to(torch.uint8)], dim=1)

    def decode(self, rows):
        values, places = rows.split([2 * self.kept, self.kept], dim=1)
        values = values.view(torch.bfloat16)
        return values.new_zeros(len(rows), self.block).scatter_(1, places.long(), values)


def train(codec=None, **zero):
    torch.manual_seed(0)
    teacher, held_out = nn.Linear(64, 64).requires_grad_(False), torch.randn(512, 64)
    model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64))
    optimizer = {"type": "AdamW", "params": {"lr": 3e-3}}
    config = {"zero_optimization": {"stage": 2, **zero}, "optimizer": optimizer}
    engine = ZeroEngine(model, config, extensions=Extensions(gradient_codec=codec))
    torch.manual_seed(1 + dist.get_rank())
    for _ in range(60):
        x = torch.randn(64, 64)
        engine.backward((engine(x) - teacher(x)).square().mean())
        engine.step()
    with torch.no_grad():
        loss = (engine(held_out) - teacher(held_out)).square().mean().item()
    return engine.stats().reduce_bytes // engine.global_steps, loss


def compare():
    return {
        "exact": train(),
        "4 bits": train(zero_quantized_gradients=True),
        "top-k": train(TopK(), zero_quantized_gradients=True),
    }


if __name__ == "__main__":
    print("codec   bytes a step  held-out loss")
    for name, (nbytes, loss) in run(compare, 2)[0].items():
        print(f"{name:6}  {nbytes:12,}  {loss:13.5f}")
