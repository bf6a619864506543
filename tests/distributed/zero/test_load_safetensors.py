"""load_safetensors gives the shards that loading the whole checkpoint would."""

import copy
import json
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from models import LanguageModel, language_loss, square_loss, stack
from oracle import Twins, close, config, sgd
from ranks import on_ranks, run
from safetensors.torch import save_file
from sharded_building import Oddities, assert_same, assert_sharded, train_beside
from torch import nn

from zeroimpl import ZeroEngine
from zeroimpl.checkpoint.safetensors import StoredTensor, find_tensors
from zeroimpl.sharding.parameters.info import param_info
from zeroimpl.utils import safe_get_full_fp32_param
from zeroimpl.zero import GatheredParameters, Init, load_safetensors


def save(state, path):
    """Write on rank 0, and return when all ranks can read."""
    if dist.get_rank() == 0:
        save_file({key: value.contiguous().clone() for key, value in state.items()}, path)
    dist.barrier()
    return path


def on_meta(build, *args):
    with torch.device("meta"):
        return build(*args)


@pytest.mark.parametrize("ranks", [1, 3])
@on_ranks()
def test_fills_a_meta_model_that_then_trains(ranks, tmp_path):
    plain, model = LanguageModel(), on_meta(LanguageModel)
    state = plain.state_dict()
    del state["embed.weight"]  # tied, so the head's key serves
    params = list(model.parameters())
    model.norm.weight.label = "kept"
    assert load_safetensors(model, save(state, tmp_path / "a.safetensors")) == ([], [])
    assert all(a is b for a, b in zip(params, model.parameters(), strict=True))
    assert model.head.weight is model.embed.weight and model.norm.weight.label == "kept"
    assert_sharded(model)
    assert_same(model, plain)
    train_beside(model, plain, language_loss)


@pytest.mark.parametrize("where", ["meta", "whole", "Init"])
@on_ranks(3)
def test_every_kind_of_tensor(where, tmp_path):
    plain = Oddities()
    plain.norm(torch.randn(4, 7))
    with Init(enabled=where == "Init"):
        model = Oddities()
    if where == "meta":
        model.to("meta")
    save(plain.state_dict(), tmp_path / "model.safetensors")
    load_safetensors(model, tmp_path)
    assert_sharded(model)
    assert_same(model, plain)
    with torch.no_grad():
        close(model.rnn(torch.ones(2, 5))[0], plain.rnn(torch.ones(2, 5))[0])


@pytest.mark.parametrize("stage", [0, 2, 3])
@on_ranks(3)
def test_fills_an_engine_and_its_masters(stage, tmp_path):
    plain, model = LanguageModel(), LanguageModel()
    path = save(plain.state_dict(), tmp_path / "a.safetensors")
    engine = ZeroEngine(model, config(stage, "bf16"), optimizer=sgd)
    with GatheredParameters(model.norm.parameters()):
        model.norm.weight.data.fill_(5)
        load_safetensors(model, path)
        assert torch.equal(model.norm.weight, plain.norm.weight.bfloat16())
    for param, expected in zip(model.parameters(), plain.parameters(), strict=True):
        assert torch.equal(safe_get_full_fp32_param(param), expected)
    assert_same(model, plain.bfloat16())
    twins = Twins(plain, config(stage, "bf16"))
    close(language_loss(engine, 0, 0), language_loss(twins.plain.model, 0, 0))


@on_ranks(3)
def test_each_element_is_read_by_one_rank(tmp_path):
    plain = nn.Linear(96, 96, bias=False).half()
    model = on_meta(nn.Linear, 96, 96, False)
    with mock.patch.object(
        StoredTensor, "read_run", autospec=True, side_effect=StoredTensor.read_run
    ) as read:
        load_safetensors(model, save(plain.state_dict(), tmp_path / "a.safetensors"))
    start = dist.get_rank() * 96 * 32
    assert [call.args[1] for call in read.call_args_list] == [slice(start, start + 96 * 32)]
    assert_same(model, plain.float())


@on_ranks(3)
def test_many_files_with_and_without_an_index(tmp_path):
    plain = stack(2)
    files = {key: f"part-{number}.safetensors" for number, key in enumerate(plain.state_dict())}
    assert len(files) > 11
    for key, name in files.items():
        save({key: plain.state_dict()[key]}, tmp_path / name)

    def check(path):
        load_safetensors(model := on_meta(stack, 2), path)
        assert_same(model, plain)

    check(tmp_path)
    index = tmp_path / "model.safetensors.index.json"
    if dist.get_rank() == 0:
        index.write_text(json.dumps({"weight_map": files}))
    save(stack(2).state_dict(), tmp_path / "stale.safetensors")
    check(tmp_path)
    check(str(index))


@on_ranks(3)
def test_one_error_names_every_misfit_and_nothing_changes(tmp_path):
    state = stack(2).state_dict()
    state["extra"] = state.pop("0.up.bias")
    state["1.up.weight"] = state["1.up.weight"].t()
    state["1.down.weight"] = state["1.down.weight"].to(torch.int8)
    model = on_meta(stack, 2)
    model.register_buffer("rotary", torch.ones(3, device="meta"), persistent=False)
    with pytest.raises(ValueError) as error:
        load_safetensors(model, save(state, tmp_path / "a.safetensors"))
    error.match(r"Missing .*: 0.up.bias\. .*rename=")
    error.match(r"Not in the model: extra\. .*strict=False")
    error.match(r"1.up.weight is \(13, 29\) in the checkpoint but \(29, 13\) here")
    error.match("1.down.weight is torch.int8")
    error.match(r"Buffers on the meta device.*: rotary\. .*zero.Init")
    assert all(param.is_meta and param_info(param) is None for param in model.parameters())


@on_ranks(3)
def test_renaming_and_a_new_head(tmp_path):
    plain = stack(2)
    state = {f"module.{key}": value for key, value in plain.state_dict().items()}
    path = save({**state, "old": torch.ones(1), "dropped": torch.ones(1)}, tmp_path / "a")
    model = on_meta(stack, 2).append(nn.Linear(13, 2, bias=False))
    plain.append(copy.deepcopy(model[2]))

    def rename(key):
        return None if key == "dropped" else key.removeprefix("module.")

    with pytest.raises(ValueError, match=r"Missing from the checkpoint: 2.weight"):
        load_safetensors(model, path, rename=rename)
    with pytest.raises(ValueError, match="two keys"):
        load_safetensors(model, path, rename=lambda key: "same")
    assert load_safetensors(model, path, strict=False, rename=rename) == (["2.weight"], ["old"])
    train_beside(model, plain, square_loss)


@on_ranks(3)
def test_trouble_on_one_rank_raises_on_all(tmp_path):
    path, odd = save(stack(1).state_dict(), tmp_path / "a.safetensors"), dist.get_rank() == 1
    model = on_meta(stack, 1)
    with pytest.raises(FileNotFoundError if odd else RuntimeError, match="absent does not exist"):
        load_safetensors(model, tmp_path / "absent" if odd else path)
    with pytest.raises(ValueError, match=r"Ranks differ.*\n.*float16.* on rank 1"):
        load_safetensors(on_meta(stack, 1).half() if odd else model, path)
    assert all(param.is_meta for param in model.parameters())
    effect = OSError("bad disk") if odd else StoredTensor.read_run
    with (
        mock.patch.object(StoredTensor, "read_run", autospec=True, side_effect=effect),
        pytest.raises(OSError if odd else RuntimeError, match="bad disk"),
    ):
        load_safetensors(model, path)


def test_an_index_stays_in_its_directory(tmp_path):
    save_file({"w": torch.ones(2)}, outside := tmp_path / "outside.safetensors")
    (folder := tmp_path / "model").mkdir()
    index = folder / "model.safetensors.index.json"
    for name in ("../outside.safetensors", "sub/../../outside.safetensors", str(outside)):
        index.write_text(json.dumps({"weight_map": {"w": name}}))
        with pytest.raises(ValueError, match="must be in its own directory"):
            find_tensors(folder)
    (folder / "link.safetensors").symlink_to(outside)  # as in the hub's cache
    index.write_text(json.dumps({"weight_map": {"w": "link.safetensors"}}))
    assert find_tensors(folder)["w"].read().tolist() == [1, 1]


def test_damaged_and_ambiguous_checkpoints(tmp_path):
    def refused(path, message, kind=ValueError):
        with pytest.raises(kind, match=message):
            find_tensors(path)

    refused(tmp_path, "no .safetensors file", FileNotFoundError)
    for name in "ab":
        save_file({"w": torch.ones(2)}, file := tmp_path / f"{name}.safetensors")
    refused(tmp_path, "w is in both")
    good = file.read_bytes()
    for content, message in [
        (b"", "does not start with a header"),
        (b"version https://git-lfs", "does not start with a header"),
        (good[:-1], "ends before w does"),
        (good.replace(b"[2]", b"[3]"), "does not fit its bytes"),
        (good.replace(b"F32", b"F33"), "unsupported dtype F33"),
    ]:
        file.write_bytes(content)
        refused(file, message)
    index = tmp_path / "model.safetensors.index.json"
    index.write_text("[]")
    refused(index, "is not an index")
    index.write_text(json.dumps({"weight_map": {"v": "a.safetensors"}}))
    refused(index, "puts v in a.safetensors, which lacks it")
    (tmp_path / "model.safetensors").write_bytes(good)
    refused(tmp_path, "each a whole checkpoint")


def test_transformers_checkpoints(tmp_path):
    pytest.importorskip("transformers")
    run(3, load_llama, folder=tmp_path)


def load_llama(folder):
    from transformers import LlamaConfig, LlamaForCausalLM, LlamaModel

    settings = LlamaConfig(
        vocab_size=37,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=2,
        num_attention_heads=2,
        tie_word_embeddings=True,
    )
    plain = LlamaForCausalLM(settings)
    plain.save_pretrained(folder / "head", max_shard_size="2KB")
    plain.model.save_pretrained(folder / "base")
    dist.barrier()
    for kind, expected in [(LlamaForCausalLM, plain), (LlamaModel, plain.model)]:
        for saved in ("head", "base"):
            model = on_meta(kind, settings)
            with pytest.raises(ValueError, match=r"Buffers on the meta device.*inv_freq"):
                load_safetensors(model, folder / saved)
            model.base_model.rotary_emb = type(plain.model.rotary_emb)(settings)
            load_safetensors(model, folder / saved)
            assert_same(model, expected)


def test_pretrained_distilgpt2():
    pytest.importorskip("transformers")
    from huggingface_hub import snapshot_download

    try:
        folder = snapshot_download(
            "distilbert/distilgpt2", allow_patterns=["config.json", "model.safetensors"]
        )
    except OSError as error:
        pytest.skip(f"distilgpt2 cannot be downloaded: {error}")
    run(2, load_distilgpt2, folder=folder)


def load_distilgpt2(folder):
    from transformers import GPT2Config, GPT2LMHeadModel

    model = on_meta(GPT2LMHeadModel, GPT2Config.from_pretrained(folder)).eval()
    load_safetensors(model, folder)
    assert model.lm_head.weight is model.transformer.wte.weight
    engine, text = ZeroEngine(model, config(3)), torch.arange(1000, 1008)[None]
    with torch.no_grad():
        close(engine(text).logits, GPT2LMHeadModel.from_pretrained(folder)(text).logits)
