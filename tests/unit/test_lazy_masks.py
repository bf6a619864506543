"""Attention by key ranges, against torch's under the whole mask that Transformers builds."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F

from zeroimpl.parallel.sequence import masks, ranges
from zeroimpl.parallel.sequence.masks import LazyMask, lazy_masks

hf = pytest.importorskip("transformers.masking_utils")

LENGTH = 23
PLACES = torch.arange(LENGTH)
CAUSAL = hf.causal_mask_function
DOCUMENTS = torch.stack(
    [torch.bucketize(PLACES, torch.tensor(ends)) for ends in ([0, 2, 14, 21], [8, 9, 10, 17])]
)
IMAGES = DOCUMENTS.where(DOCUMENTS % 2 == 0, -1)
PACKED = hf.and_masks(CAUSAL, hf.packed_sequence_mask_function(DOCUMENTS))
PADDING = torch.stack([(PLACES >= 9) & (PLACES < 21), PLACES < 6])
PATTERNS = {
    "packed": (PACKED, None),
    "padded": (CAUSAL, PADDING),
    "holes, and a sequence of padding": (CAUSAL, torch.stack([PLACES % 7 != 5, PLACES < 0])),
    "window": (hf.sliding_window_causal_mask_function(3), PADDING),
    "packed window": (hf.and_masks(PACKED, hf.sliding_window_overlay(6)), None),
    "bidirectional": (hf.bidirectional_mask_function, PADDING),
    "images": (hf.or_masks(CAUSAL, hf.blockwise_overlay(IMAGES)), None),
}


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    for module in (masks, ranges):
        monkeypatch.setattr(module, "tile_size", lambda _: 4)


def build(function, padding, lazy=True, **more):
    sizes = {"batch_size": 2, "q_length": LENGTH, "kv_length": LENGTH}
    given = sizes | {"allow_is_causal_skip": False} | more
    with lazy_masks() if lazy else nullcontext():
        builder = hf.ALL_MASK_ATTENTION_FUNCTIONS["sdpa"]
        return builder(mask_function=function, attention_mask=padding, **given)


def attend(mask, **options):
    """Return the output and the three gradients."""
    torch.manual_seed(0)
    shapes = (4, 5), (2, 5), (2, 3)
    tensors = [torch.randn(2, heads, LENGTH, width).requires_grad_() for heads, width in shapes]
    output = F.scaled_dot_product_attention(*tensors, mask, scale=0.3, enable_gqa=True, **options)
    return output, *torch.autograd.grad(output, tensors, torch.randn(output.shape))


@pytest.mark.parametrize("name", PATTERNS)
def test_attention_has_the_plain_output_and_gradients(name):
    lazy, whole = build(*PATTERNS[name]), build(*PATTERNS[name], lazy=False)
    assert type(lazy) is LazyMask and type(whole) is torch.Tensor
    torch.testing.assert_close(attend(lazy.detach()), attend(whole))
    assert not lazy._whole.cache_info().currsize
    assert torch.equal(lazy, whole)


def test_long_documents_and_padding_need_no_mask():
    pieces = build(CAUSAL, PADDING)._ranges.pieces
    documents = [piece.queries for piece in pieces if piece.is_causal]
    assert documents == [slice(9, 21), slice(0, 6)]
    assert all(piece.keys == slice(0, 1) for piece in pieces if piece.needs_mask)


def test_an_edit_counts():
    lazy, whole = build(PACKED, None), build(PACKED, None, lazy=False).clone()
    for mask in (lazy.detach(), whole):
        mask[..., 0] = True
    torch.testing.assert_close(attend(lazy), attend(whole))


def test_a_mask_without_ranges_is_built_whole_and_a_needless_one_not_at_all():
    def dilated(batch, head, query, key):
        return (query - key) % 2 == 0

    assert torch.equal(mask := build(dilated, None), build(dilated, None, lazy=False))
    assert type(mask) is torch.Tensor
    assert build(CAUSAL, None, allow_is_causal_skip=True) is None


def test_backward_draws_the_dropout_of_forward_under_its_autocast():
    """The output is linear in the values, so their gradient tells which weights were dropped."""
    query, key, value = (torch.randn(2, 1, LENGTH, 4).requires_grad_() for _ in range(3))
    with torch.autocast("cpu", torch.float16):
        output = F.scaled_dot_product_attention(query, key, value, build(PACKED, None), 0.5)
    assert output.dtype == torch.float16
    (grad,) = torch.autograd.grad(output.sum(), value)
    torch.testing.assert_close((grad * value).sum(2), output.float().sum(2), atol=0.03, rtol=0)
