"""One of two ranks that train a small model at stage 3, and compare it with plain PyTorch."""

import copy

import torch
from torch import nn

from zeroimpl.doctor.isolation import PASSED
from zeroimpl.engine.engine import ZeroEngine

_STEPS = 3
_ADAM = {"lr": 0.01, "eps": 1e-4, "weight_decay": 0.1}
_CONFIG = {
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
    "optimizer": {"type": "AdamW", "params": _ADAM},
    "gradient_clipping": 0,
}


def main() -> None:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(7, 33), nn.Tanh(), nn.Linear(33, 5))
    batches = torch.randn(_STEPS, 2, 3, 7)
    expected = _train_plainly(copy.deepcopy(model), batches)

    engine = ZeroEngine(model, _CONFIG)
    for batch in batches.to(engine.device):
        engine.backward(engine(batch[engine.global_rank]).square().mean())
        engine.step()
    for name, weight in engine.named_full_parameters():
        torch.testing.assert_close(weight.cpu(), expected[name], rtol=0, atol=1e-4)
    if engine.global_rank == 0:
        how = f"{engine.device.type} over {torch.distributed.get_backend()}"
        print(f"{PASSED}{engine.world_size} ranks on {how} match plain PyTorch at stage 3")


def _train_plainly(model: nn.Module, batches: torch.Tensor) -> dict[str, torch.Tensor]:
    optimizer = torch.optim.AdamW(model.parameters(), **_ADAM)  # type: ignore[arg-type]
    for batch in batches:
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


if __name__ == "__main__":
    main()
