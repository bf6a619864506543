"""Whatever is done to lazy logits gives what it gives on real ones, and stays lazy where it can."""

import copy
import pickle
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from zeroimpl.config.tiling import Tiling
from zeroimpl.parallel.sequence.mixers import mixes_by_itself
from zeroimpl.tiling.layers import find_tiled_layers, lazy_head, tiled_mlp
from zeroimpl.tiling.logits import LazyLogits

WORDS, TILE = 19, 4
LABELS = torch.randint(WORDS, (2, 11), generator=torch.Generator().manual_seed(0))
MASKED = LABELS.masked_fill(LABELS % 3 == 0, -100)
PER_WORD = torch.linspace(0.5, 2, WORDS)


def loss(logits, labels=MASKED, **options):
    return F.cross_entropy(logits.reshape(-1, logits.shape[-1]), labels.reshape(-1), **options)


def in_place(logits):
    same = logits.float()
    logits /= 2
    logits.tanh_()
    return loss(same)


def edited(logits):
    logits[..., 3] = -5
    return loss(logits)


class OwnFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        ctx.save_for_backward(logits)
        return (logits * logits).sum(-1)

    @staticmethod
    def backward(ctx, grad):
        return 2 * ctx.saved_tensors[0] * grad.unsqueeze(-1)


TILED = {
    "capped": lambda x: loss((torch.tanh(x / 3) * 3).float()) / 8,
    "shifted": lambda x: nn.CrossEntropyLoss()(
        x[..., :-1, :].contiguous().view(-1, WORDS), MASKED[:, 1:].reshape(-1)
    ),
    "summed": lambda x: loss(x.double(), reduction="sum"),
    "per token": lambda x: loss(x, reduction="none"),
    "smoothed": lambda x: loss(x, weight=PER_WORD, label_smoothing=0.1),
    "another index ignored": lambda x: loss(x, LABELS, ignore_index=3),
    "all masked": lambda x: loss(x, torch.full_like(LABELS, -100)),
    "nll": lambda x: F.nll_loss(x.flatten(0, 1).log_softmax(1), MASKED.flatten()),
    "gathered": lambda x: torch.gather(F.log_softmax(x, dim=-1), dim=2, index=LABELS[..., None]),
    "entropy": lambda x: -(x.softmax(-1) * x.log_softmax(-1)).sum(-1),
    "by rows": lambda x: torch.stack([torch.logsumexp(row, dim=-1) for row in x]),
    "in chunks": lambda x: torch.cat([part.mean(-1, True) for part in x.split(5, dim=1)], 1),
    "chosen tokens": lambda x: loss(x[MASKED != -100], MASKED[MASKED != -100]),
    "one token": lambda x: x[1, 2].amax(-1),
    "fewer words": lambda x: loss(x[:, :, :7], LABELS % 7),
    "word constants": lambda x: loss((1 - x + PER_WORD[None]).masked_fill(PER_WORD > 1.9, -9)),
    "accuracy": lambda x: x.detach().argmax(dim=-1),
    "in place": in_place,
    "a function of the script's": lambda x: OwnFunction.apply(x * 2),
}
WHOLE = {
    "over tokens": lambda x: x.softmax(1),
    "one word": lambda x: x[..., 3],
    "flat": lambda x: x.view(-1),
    "transposed": lambda x: F.cross_entropy(x.transpose(1, 2), MASKED),
    "soft labels": lambda x: F.cross_entropy(x[0], PER_WORD.softmax(0).expand(11, -1)),
    "token factors": lambda x: x * LABELS[..., None],
    "joined": lambda x: torch.cat([x, x[:1]]),
    "edited": edited,
}


class Call:
    """A head and some hidden states."""

    def __init__(self):
        torch.manual_seed(0)
        self.head, self.hidden = nn.Linear(8, WORDS), torch.randn(2, 11, 8, requires_grad=True)

    def lazy(self):
        return lazy_head(self.head, TILE, self.head.forward, self.hidden)

    def outcome(self, use, logits):
        result = use(logits)
        if not result.requires_grad:
            return [result]
        incoming = torch.linspace(1, 2, result.numel()).view_as(result).to(result.dtype)
        return [result, *torch.autograd.grad(result, [self.hidden, self.head.weight], incoming)]

    def check(self, use):
        found, expected = (self.outcome(use, x) for x in (self.lazy(), self.head(self.hidden)))
        torch.testing.assert_close(found, expected, equal_nan=True)


@pytest.mark.parametrize("use", TILED)
def test_a_use_is_done_tile_by_tile(use, monkeypatch):
    monkeypatch.setattr(LazyLogits, "materialize", None)
    if use == "a function of the script's":
        monkeypatch.undo()  # its backward returns a whole gradient
    Call().check(TILED[use])


@pytest.mark.parametrize("use", WHOLE)
def test_any_other_use_gets_the_whole_logits_with_a_warning(use):
    with pytest.warns(UserWarning, match="zeroimpl.tiling has to compute the whole logits"):
        Call().check(WHOLE[use])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients_they_are_read_like_any_tensor(mode):
    call = Call()
    with mode():
        logits, expected = call.lazy(), call.head(call.hidden)
        assert (logits.shape, logits.dtype, len(logits)) == (expected.shape, expected.dtype, 2)
        assert logits.is_contiguous() and not logits[:, 1:].is_contiguous()
        assert repr(logits) == "Lazy logits of shape (2, 11, 19) and dtype torch.float32"
        last = logits[:, -1].to(torch.float32, copy=True)
        last[:, 0] = 7
        logits[0].cpu()
    copies = copy.deepcopy(logits), pickle.loads(pickle.dumps(logits)), torch.tensor(logits.numpy())
    for found in (logits.clone(), *copies):
        assert type(found) is torch.Tensor and not found.requires_grad
        torch.testing.assert_close(found, expected)


def test_the_head_runs_as_it_would_have_in_the_forward():
    call = Call()
    call.head = nn.Sequential(nn.Dropout(0.9), call.head).eval()
    with torch.autocast("cpu", torch.bfloat16):
        logits, expected = call.lazy(), call.head(call.hidden)
    call.head.train()
    assert logits.dtype == torch.bfloat16
    torch.testing.assert_close(logits.clone(), expected)
    assert call.head[0].training


def test_logits_that_cannot_be_computed_any_more_are_an_error():
    call = Call()
    logits, kept = call.lazy(), call.lazy()
    expected = kept.clone()
    call.head.weight.detach().add_(1)
    with pytest.raises(RuntimeError, match=r"head's weights have changed .* zeroimpl.tiling"):
        logits.argmax(-1)
    assert torch.equal(kept, expected)
    logits = call.lazy()
    call.hidden.detach().add_(1)
    with pytest.raises(RuntimeError, match=r"hidden states have changed .* zeroimpl.tiling"):
        logits.argmax(-1)


def test_a_hook_sees_the_gradient_or_is_refused():
    call = Call()
    logits, plain = call.lazy(), call.head(call.hidden)
    for each in (logits, plain):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            each.retain_grad()
        loss(each).backward()
    torch.testing.assert_close(logits.grad, plain.grad)
    loss(logits := call.lazy())
    with pytest.raises(RuntimeError, match=r"retain_grad would miss .* zeroimpl.tiling"):
        logits.retain_grad()
    scaled = (logits := call.lazy()) / 2
    with pytest.warns(UserWarning, match="whole logits"):
        logits.register_hook(torch.neg)
    with pytest.raises(RuntimeError, match=r"A hook or retain_grad would miss .* zeroimpl.tiling"):
        loss(scaled)


@pytest.mark.filterwarnings("ignore:zeroimpl.tiling has to compute")
@pytest.mark.parametrize("how", ["function", "reentrant checkpoint"])
def test_logits_that_a_function_returns_keep_its_backward(how):
    class Reversed(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, grad: -grad)

    def gradient(logits):
        if how == "function":
            logits = Reversed.apply(logits)
        else:
            logits = checkpoint(torch.tanh, logits, use_reentrant=True)
        call.hidden.grad = None
        (loss(logits[:, :]) + call.hidden.sum()).backward()
        return call.hidden.grad

    call = Call()
    torch.testing.assert_close(gradient(call.lazy()), gradient(call.head(call.hidden)))


@pytest.mark.parametrize("edit", [edited, lambda logits: logits.transpose(0, 1).mul_(2)])
def test_a_function_of_edited_logits_is_refused(edit):
    with pytest.warns(UserWarning, match="whole logits"):
        edit(logits := Call().lazy())
    with pytest.raises(RuntimeError, match=r"edited in place and given .* zeroimpl.tiling"):
        OwnFunction.apply(logits).sum().backward()


@pytest.mark.parametrize("tiled", [lazy_head, tiled_mlp])
def test_a_loss_on_what_an_inner_hook_collects_has_its_gradient(tiled):
    call, seen = Call(), []
    layer = nn.Sequential(call.head, nn.Tanh())
    call.head.register_forward_hook(lambda _, args, output: seen.append(output))
    with pytest.warns(
        UserWarning, match="leaves Sequential untiled while its 0 has a forward hook"
    ):
        tiled(layer, TILE, layer.forward, call.hidden)
    (collected,) = seen
    torch.testing.assert_close(
        call.outcome(loss, collected), call.outcome(loss, call.head(call.hidden))
    )


def test_a_pre_hook_inside_an_mlp_sees_all_tokens():
    call, seen = Call(), []
    layer = nn.Sequential(call.head, nn.Tanh())
    layer[1].register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    with pytest.warns(UserWarning, match="leaves Sequential untiled"):
        tiled_mlp(layer, TILE, layer.forward, call.hidden)
    assert [(x.shape[:2], x.requires_grad) for x in seen] == [(LABELS.shape, True)]


def shifted(x):
    return torch.cat([x[:, :1], x[:, :-1]], 1)


def test_an_mlp_whose_code_mixes_tokens_is_neither_tiled_nor_sliced():
    class PlainMLP(nn.Sequential):
        pass

    class ShiftingMLP(nn.Sequential):
        def forward(self, x):
            return self[0](shifted(x))

    block = nn.Sequential(PlainMLP(nn.Linear(3, 3)), ShiftingMLP(nn.Linear(3, 3)))
    assert find_tiled_layers(block, Tiling(enabled=True)).mlps == [block[0]]
    assert mixes_by_itself(block[1]) and not mixes_by_itself(block[0])


class FunctionalDropout(nn.Module):
    def forward(self, x):
        return F.dropout(x, 0.4)


@pytest.mark.parametrize("dropout", [nn.Dropout(0.4), FunctionalDropout()])
def test_all_uses_see_the_same_dropout_masks(dropout):
    def log_probs(x):
        return x.gather(-1, LABELS[..., None])[..., 0] - torch.stack([y.logsumexp(-1) for y in x])

    def outcome(logits_of):
        torch.manual_seed(1)
        result = log_probs(logits_of())
        return result, torch.autograd.grad(result.sum(), [call.hidden, *call.head.parameters()])

    call = Call()
    call.head = nn.Sequential(dropout, call.head)
    torch.testing.assert_close(outcome(call.lazy), outcome(lambda: call.head(call.hidden)))
    assert call.head[0].training


@pytest.mark.parametrize("computed", [False, True])
def test_the_weights_of_a_functional_call_are_used_after_it(computed):
    call, other = Call(), torch.randn(WORDS, 8, requires_grad=True)

    def outcome():
        weights = {"weight": other.exp() if computed else other}
        result = loss(torch.func.functional_call(call.head, weights, call.hidden))
        return result, torch.autograd.grad(result, [call.hidden, other])

    expected = outcome()
    call.head.forward = partial(lazy_head, call.head, TILE, call.head.forward)
    torch.testing.assert_close(outcome(), expected)


@pytest.mark.parametrize("edit", [lambda x: x.div_(2), lambda x: x.zero_()])
@torch.no_grad()
def test_an_edit_through_another_view_is_an_error(edit):
    logits = Call().lazy()
    shifted, copied = logits[:, 1:], logits[:, 1:].contiguous()
    edit(copied)
    logits.argmax(-1)
    edit(shifted)
    shifted.argmax(-1)
    with pytest.raises(RuntimeError, match=r"Another view .* zeroimpl.tiling"):
        logits.argmax(-1)
