"""Models that plain PyTorch trains and sharding tends to break.

Each is called as `model(x, rank, step)` and returns a loss, or says otherwise in `loss`.
"""

import contextlib
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from models import WIDTH, Block, stack
from oracle import batch, seeded
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

CASES = {}


def linear():
    return nn.Linear(WIDTH, WIDTH)


def linears(count):
    return nn.ModuleList(linear() for _ in range(count))


class Case(nn.Module):
    def __init_subclass__(cls):
        CASES[cls.__name__] = cls

    def __init__(self):
        super().__init__()
        self.first, self.layers, self.last = linear(), linears(4), linear()

    def forward(self, x, rank, step):
        return self.last(self.body(self.first(x), rank, step).tanh()).square().mean()

    @staticmethod
    def loss(model, rank, step):
        return model(batch(rank, step, 5, WIDTH), rank, step)


# Ranks that take different paths


class ExpertByRank(Case):
    def body(self, x, rank, step):
        return self.layers[rank](x)


class ExpertsByData(Case):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(WIDTH, 8), nn.ModuleList(Block() for _ in range(8))

    def body(self, x, rank, step):
        weights, choices = self.router(x).softmax(-1).max(-1)
        out = torch.zeros_like(x)
        for choice in choices.unique().tolist():
            rows = choices == choice
            out[rows] = self.experts[choice](x[rows]) * weights[rows, None]
        return out


class BranchOnOneRank(Case):
    def body(self, x, rank, step):
        return x + self.layers[0](x) if rank == 0 else x


class LayerDrop(Case):
    def body(self, x, rank, step):
        for layer, draw in zip(
            self.layers, torch.rand(4, generator=seeded(rank, step)), strict=True
        ):
            x = x + layer(x) if draw < 0.5 else x
        return x


class LoopsOfDifferentLength(Case):
    def body(self, x, rank, step):
        for _ in range(1 + (rank + step) % 3):
            x = self.layers[1](self.layers[0](x).tanh())
        return x


class OppositeOrders(Case):
    def body(self, x, rank, step):
        for layer in self.layers[:: 1 if (rank + step // 2) % 2 else -1]:
            x = x + layer(x)
        return x


class OptionalLayer(Case):
    def body(self, x, rank, step):
        return self.layers[0](x) if step % 2 else x


class OptionalLastLayer(Case):
    def forward(self, x, rank, step):
        x = self.layers[0](self.first(x))
        return (x if step % 2 else self.last(x)).square().mean()


class HeadUsedOnlyOnce(Case):
    def body(self, x, rank, step):
        return self.layers[0](x) if step == 0 else x


class RankWithoutAnyGradient(Case):
    def forward(self, x, rank, step):
        if rank == step % 2:
            return x.new_zeros((), requires_grad=True) * 1
        return self.first(x).square().mean()


class DifferentNumbersOfForwards(Case):
    def body(self, x, rank, step):
        return self.layers[0](x)

    @staticmethod
    def loss(model, rank, step):
        with torch.no_grad():
            for _ in range(2 + rank):
                Case.loss(model, rank, step)
        return sum(Case.loss(model, rank, step + 9 * n) for n in range(1 + (rank + step) % 2))


class RawSubmodulesAndEvalInTurn(Case):
    def body(self, x, rank, step):
        return self.layers[1](self.layers[0](x))

    @staticmethod
    def loss(model, rank, step):
        model.eval()
        with torch.inference_mode():
            target = model.layers[rank](batch(rank, step, 5, WIDTH)).mean().item()
            target += Case.loss(model, rank, step).item()
        model.train()
        return Case.loss(model, rank, step) * target


# Use that hooks cannot see


class ParentReadsWeight(Case):
    def body(self, x, rank, step):
        for layer in self.layers:
            x = F.linear(x, layer.weight.t(), layer.bias)
        return x @ self.layers[rank].weight.T


class FusedLossOutsideForward(Case):
    def forward(self, x, rank, step):
        return self.first(x)

    @staticmethod
    def loss(model, rank, step):
        return F.linear(Case.loss(model, rank, step), model.last.weight).square().mean()


class PenaltyOnAllWeights(Case):
    def body(self, x, rank, step):
        return x

    @staticmethod
    def loss(model, rank, step):
        together = torch.cat([p.flatten() for p in model.layers.parameters()]).square().mean()
        return Case.loss(model, rank, step) + together + sum(p.norm() for p in model.parameters())


class ForwardCalledDirectly(Case):
    def __init__(self):
        super().__init__()
        self.blocks = stack(2)

    @staticmethod
    def loss(model, rank, step):
        x = model.blocks[0].forward(batch(rank, step, 5, WIDTH))
        return model.blocks[1].norm(x).mul(x).square().mean()


class Positions(nn.Embedding):
    def forward(self, length):
        return self.weight[:length]


class ReturnedViewOfAWeight(Case):
    def __init__(self):
        super().__init__()
        self.positions = Positions(WIDTH + 1, WIDTH)

    def body(self, x, rank, step):
        view = self.positions(5)
        for layer in self.layers:
            x = layer(x) * view
        return x


class BiasForLater(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight), self.bias


class ReturnedParameter(Case):
    def __init__(self):
        super().__init__()
        self.split = BiasForLater(WIDTH, WIDTH)

    def body(self, x, rank, step):
        x, bias = self.split(x)
        for layer in self.layers:
            x = layer(x)
        return x * bias


@dataclass
class Box:
    content: object


class Boxing(Block):
    def forward(self, box):
        return Box(super().forward(box.content))


class OutputsInPlainObjects(Case):
    def __init__(self):
        super().__init__()
        self.boxes = nn.Sequential(Boxing(), Boxing(), Boxing())

    def body(self, x, rank, step):
        return self.boxes(Box(x)).content


class InPlaceEditsOfOutputs(Case):
    def body(self, x, rank, step):
        x = x.unsqueeze(0)  # a linear layer then returns a view
        for layer in self.layers:
            x = layer(x).mul_(2).relu_()
        return x


class CalledTwice(Case):
    def body(self, x, rank, step):
        return self.first(self.layers[0](x).tanh())


class SharedModule(Case):
    def __init__(self):
        super().__init__()
        self.blocks = stack(3)
        self.blocks[2].up = self.blocks[0].up
        self.last.weight = self.first.weight

    def body(self, x, rank, step):
        return self.blocks(x)


class GradientPenalty(Case):
    def body(self, x, rank, step):
        return self.layers[1](self.layers[0](x).tanh())

    @staticmethod
    def loss(model, rank, step):
        x = batch(rank, step, 5, WIDTH).requires_grad_()
        score = model(x, rank, step)
        (slope,) = torch.autograd.grad(score, x, create_graph=True)
        return score + 100 * slope.square().sum()


class GradientInsideForward(Case):
    def body(self, x, rank, step):
        energy = self.layers[1](self.layers[0](x).tanh()).square().sum()
        return torch.autograd.grad(energy, x, create_graph=True)[0]


class SecondOrderInTheWeights(Case):
    def body(self, x, rank, step):
        return self.layers[0](x)

    @staticmethod
    def loss(model, rank, step):
        inner, params = Case.loss(model, rank, step), list(model.parameters())
        grads = torch.autograd.grad(inner, params, create_graph=True, allow_unused=True)
        return inner + sum(grad.square().sum() for grad in grads if grad is not None)


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, stashed):
        ctx.save_for_backward(x, weight)
        ctx.stashed = stashed
        return x * weight * stashed.bias

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        grad = grad * ctx.stashed.bias
        return grad * weight, (grad * x).sum(0), None


class CustomFunction(Case):
    def body(self, x, rank, step):
        x = Scale.apply(x, self.layers[0].bias, self.layers[1])
        return self.layers[3](self.layers[2](x))


class FrozenNormAndAdapter(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.base, self.adapter = nn.LayerNorm(WIDTH), linear(), linear()
        nn.init.normal_(self.norm.weight)
        self.norm.requires_grad_(False), self.base.requires_grad_(False)

    def forward(self, x):
        x = Scale.apply(self.norm(x) * self.norm.weight, self.base.bias, self.norm) + self.norm(x)
        return self.base(x) + self.adapter(x)


class Checkpointed(Case):
    reentrant = False

    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*(FrozenNormAndAdapter() for _ in range(6)))

    def run(self, function, *args):
        return checkpoint(function, *args, use_reentrant=self.reentrant)

    def body(self, x, rank, step):
        for block in self.blocks[rank:]:
            x = self.run(block, x)
        return x


class CheckpointedWhole(Checkpointed):
    def body(self, x, rank, step):
        return self.run(self.blocks, x)


class CheckpointedWithoutHooks(Checkpointed):
    def body(self, x, rank, step):
        def region(x):
            for block in self.blocks:
                x = block.forward(x)
            return x

        return self.run(region, x)


class CheckpointedTwice(Checkpointed):
    def body(self, x, rank, step):
        return self.run(self.layers[0], x) + self.run(self.layers[0], x.sin())


class CheckpointedNested(Checkpointed):
    def body(self, x, rank, step):
        return self.run(lambda x: self.layers[1](self.run(self.layers[0], x).tanh()), x)


class CheckpointedWithWeightsAsInputs(Checkpointed):
    def body(self, x, rank, step):
        for layer in self.layers:
            x = self.run(F.linear, x, layer.weight, layer.bias)
        return x


class CheckpointedFromOutside(Checkpointed):
    def forward(self, x, rank, step):
        return self.blocks(x).square().mean()

    @staticmethod
    def loss(model, rank, step):
        return model.run(model, batch(rank, step, 5, WIDTH).requires_grad_(), rank, step)


for _case in [case for case in CASES.values() if issubclass(case, Checkpointed)]:
    type(f"Reentrant{_case.__name__}", (_case,), {"reentrant": True})


class Offloading(Block):
    def forward(self, x):
        with torch.autograd.graph.save_on_cpu():
            return super().forward(x)


class Keeping(Block):
    def forward(self, x):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach(), lambda t: t):
            return super().forward(x)


class OtherSavedTensorHooks(Case):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(Offloading(), Offloading(), Keeping(), Keeping(), Block())

    def body(self, x, rank, step):
        with torch.autograd.graph.save_on_cpu():
            return self.blocks(x)


class TorchLayers(Case):
    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoderLayer(WIDTH, 1, 7, dropout=0)
        self.lstm, self.gru = nn.LSTM(WIDTH, WIDTH, 2), nn.GRUCell(WIDTH, WIDTH)

    def body(self, x, rank, step):
        return self.gru(self.lstm(self.encoder(x))[0])


class Parametrized(Case):
    def __init__(self):
        super().__init__()
        parametrizations.weight_norm(self.layers[0])
        parametrizations.orthogonal(self.layers[1])

    def body(self, x, rank, step):
        return self.layers[1](self.layers[0](x)) @ self.layers[0].weight


class ParameterContainers(Case):
    def __init__(self):
        super().__init__()
        self.listed = nn.ParameterList(torch.randn(WIDTH, WIDTH) / 4 for _ in range(3))
        self.keyed = nn.ParameterDict({"gain": torch.randn(WIDTH)})

    def body(self, x, rank, step):
        return x @ self.listed[rank] * self.keyed["gain"]


class Constrained(nn.Linear):
    def forward(self, x):
        self.weight.data = torch.renorm(self.weight.data, 2, 0, 0.5)
        self.bias.data.clamp_(-0.1, 0.1)
        return super().forward(x)


class EditsItsWeightsInForward(Case):
    def __init__(self):
        super().__init__()
        self.constrained = Constrained(WIDTH, WIDTH)

    def body(self, x, rank, step):
        with torch.no_grad():
            self.layers[0].weight.clamp_(-0.2, 0.2)
        return self.layers[0](self.constrained(x))


class Binarised(nn.Linear):
    def forward(self, x):
        weight = self.weight.to(torch.float64)
        weight.data.sign_()
        return F.linear(x.double(), weight).float() / 4


class StraightThroughEstimator(Case):
    def __init__(self):
        super().__init__()
        self.binarised = Binarised(WIDTH, WIDTH)

    def body(self, x, rank, step):
        return self.binarised(x)


class SparseGradients(Case):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(31, WIDTH, sparse=True)
        self.bag = nn.EmbeddingBag(31, WIDTH, sparse=True)

    def body(self, x, rank, step):
        rows = torch.randint(31, (5, 2), generator=seeded(rank, step)).to(x.device)
        return x + self.table(rows[:, 0]) + self.bag(rows)


class Failing(nn.Linear):
    def forward(self, x):
        raise KeyError(super().forward(x))


class ExceptionCaughtInForward(Case):
    def __init__(self):
        super().__init__()
        self.failing = Failing(WIDTH, WIDTH)

    def body(self, x, rank, step):
        if rank == step % 2:
            with contextlib.suppress(KeyError):
                self.failing(x)
        return self.layers[0](x)


class ExceptionCaughtAroundForward(ExceptionCaughtInForward):
    def body(self, x, rank, step):
        return self.failing(x) if step < 0 else self.layers[0](x)

    @staticmethod
    def loss(model, rank, step):
        with contextlib.suppress(KeyError):
            Case.loss(model, rank, -1 if rank == step % 2 else 0)
        return Case.loss(model, rank, step)


class Delegating(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def __getattr__(self, name):
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("inner"), name)

    def forward(self, x):
        return self.inner.forward(x)


class DelegatingWrapper(Case):
    def __init__(self):
        super().__init__()
        self.wrapped = Delegating(Delegating(Block()))

    def body(self, x, rank, step):
        return self.wrapped(x) * self.wrapped.norm.weight


class Packed(nn.Parameter):
    """A parameter class with attributes of its own, as quantisation libraries have."""


class Dequantize(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, packed):
        ctx.packed = packed
        return x @ Dequantize.unpack(packed).t()

    @staticmethod
    def backward(ctx, grad):
        return grad @ Dequantize.unpack(ctx.packed), None

    @staticmethod
    def unpack(packed):
        assert isinstance(packed, Packed)
        nibbles = torch.cat([packed.data >> 4, packed & 15], 1)[:, :WIDTH]
        return (nibbles.float() - 8) / 20


class LoraLayer(nn.Module):
    def __init__(self, quantised):
        super().__init__()
        if quantised:
            self.packed = Packed(torch.randint(256, (WIDTH, 7), dtype=torch.uint8), False)
        else:
            self.base = linear().bfloat16().requires_grad_(False)
        self.quantised = quantised
        self.a, self.b = nn.Linear(WIDTH, 2, bias=False), nn.Linear(2, WIDTH, bias=False)

    def forward(self, x):
        base = Dequantize.apply(x, self.packed) if self.quantised else self.base(x.bfloat16())
        return base + self.b(self.a(x))


class Lora(Case):
    quantised = False

    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*(LoraLayer(self.quantised) for _ in range(4)))

    def body(self, x, rank, step):
        return self.blocks(x)


class QLora(Lora):
    quantised = True
