"""Chapter 8: three ranks share one sequence. Each has a third of its tokens, or of its heads."""

import functools

import harness
import torch
import torch.distributed as dist
import toy_attention
from tabulate import tabulate
from toy import N, adam
from toy_attention import BLOCKS, HEADS, TOKENS, WIDTH, P, attend

from zeroimpl import ZeroEngine, testing
from zeroimpl.sequence import DistributedAttention
from zeroimpl.utils import safe_get_full_grad

BY_TOKENS, BY_HEADS = 1, 2  # the dimensions of [batch, tokens, heads, 8]
sent = []  # the bytes of each collective of the running step


class Trade(torch.autograd.Function):
    """Cuts a tensor along one dimension, and joins the parts that arrive along another."""

    @staticmethod
    def forward(ctx, x, cut, join):
        ctx.cut, ctx.join = cut, join
        outgoing = torch.stack(x.chunk(N, cut))  # part r is for rank r
        arrived = torch.empty_like(outgoing)
        dist.all_to_all_single(arrived, outgoing)
        sent.append(outgoing.nbytes * (N - 1) // N)
        return torch.cat(arrived.unbind(), join)

    @staticmethod
    def backward(ctx, grad):
        return Trade.apply(grad, ctx.join, ctx.cut), None, None


def split_attend(query, key, value):  # each: [1, 200, 6, 8]
    query, key, value = (Trade.apply(x, BY_HEADS, BY_TOKENS) for x in (query, key, value))
    output = attend(query, key, value)  # [1, 600, 2, 8]
    return Trade.apply(output, BY_TOKENS, BY_HEADS)  # [1, 200, 6, 8]


class Trainer:
    """The weights are replicated, as in chapter 0."""

    def __init__(self, model):
        for block in model:
            block.attend = split_attend
        self.params, self.steps = list(model.parameters()), 0
        self.moments = [torch.zeros(2, param.numel()) for param in self.params]

    def backward(self, loss):
        loss.backward()
        for param in self.params:
            dist.all_reduce(param.grad)  # a sum: the ranks' losses are parts of one loss
            sent.append(2 * param.nbytes * (N - 1) // N)

    def step(self):
        self.steps += 1
        for param, moments in zip(self.params, self.moments, strict=True):
            adam(param.data.view(-1), param.grad.view(-1), moments, self.steps)
            param.grad = None


def with_activations(model, *args):
    """Return a loss, and the bytes that autograd keeps for its backward, apart from weights."""
    kept = {}

    def note(tensor):
        if tensor.shape[-2:] not in (param.T.shape for param in model.parameters()):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        return toy_attention.loss(model, *args), sum(kept.values())


def train(model, trainer, gradient_of):
    """Train on this rank's tokens, beside one process that has them all."""
    plain, mistakes = testing.Plain(toy_attention.model(), harness.optimizer), []

    def check(what, name, found, expected):
        if (found - expected).abs().max() > 1e-3 * expected.abs().max():
            mistakes.append(f"step {step}: the {what} of {name}")

    for step in range(harness.STEPS):
        sent.clear()
        loss, activations = with_activations(model, step, dist.get_rank(), N)
        trainer.backward(loss)
        plain.backward(toy_attention.loss(plain.model, step), share=1)
        for name, param in model.named_parameters():
            check("gradients", name, gradient_of(param), plain.grads[name])
        trainer.step()
        plain.step()
        for name, param in model.named_parameters():
            check("weights", name, param, plain.params[name])
    assert not mistakes, mistakes[0]
    return activations


def experiments():
    model = toy_attention.model()
    naive = train(model, Trainer(model), lambda param: param.grad), sum(sent)

    model = toy_attention.model()
    for block in model:
        block.split = DistributedAttention(attend, None)
        block.attend = functools.partial(block.split, batch_dim_idx=0)
    config = {"sequence_parallel_size": N, "gradient_clipping": 0}
    engine = ZeroEngine(model, config, optimizer=harness.optimizer)
    activations, stats = train(model, engine, safe_get_full_grad), engine.stats()
    ours = activations, (stats.model_bytes + stats.reduce_bytes) // harness.STEPS
    return naive, ours, (with_activations(toy_attention.model(), 0)[1], 0)


if __name__ == "__main__":
    own = 4 * TOKENS // N  # the bytes of one number for each of a rank's tokens
    activations = own * (BLOCKS * (11 * WIDTH + HEADS) + WIDTH)
    formula = activations, (BLOCKS * 8 * WIDTH * own + 2 * 4 * P) * (N - 1) // N
    labels = ["bytes of activations", "bytes sent"]
    rows = zip(labels, formula, *testing.run(experiments, N)[0], strict=True)
    print(f"On {N} ranks, gradients and weights equal plain PyTorch's. One step on rank 0:")
    print(tabulate(rows, ["", "formula", "naive", "zeroimpl", "one process"], intfmt=","))
