"""A damaged or hostile checkpoint gets an error that names the file, and changes nothing."""

import json
import os
import random
import re
import shutil
from contextlib import closing, suppress
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import xxhash
from counting import Counter, build, count, counted
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import config
from paths import SUPPORT
from ranks import on_ranks
from resuming import Run, assert_identical

from zeroimpl import CheckpointError
from zeroimpl.checkpoint import get_fp32_state_dict_from_zero_checkpoint, objects
from zeroimpl.checkpoint.format import manifest
from zeroimpl.checkpoint.format.reader import Reader
from zeroimpl.checkpoint.opening import open_alone

FORMAT_1 = SUPPORT / "formats" / "1" / "global_step2"


def flip(path, place):
    data = bytearray(path.read_bytes())
    data[place] ^= 4
    path.write_bytes(data)


def link_to_a_copy_outside(path):
    path.symlink_to(path.rename(path.parents[2] / f"moved from {path.parents[1].name}"))


def pipe(path):
    path.unlink()
    os.mkfifo(path)


FILE, MANIFEST = "*/*rank00001.safetensors", "*/manifest.json"
DAMAGE = [
    (FILE, Path.unlink, "is missing"),
    (FILE, lambda path: os.truncate(path, 5000), "it has 5,000 bytes, not"),
    (FILE, lambda path: os.truncate(path, 0), "it has 0 bytes"),
    (FILE, lambda path: os.truncate(path, 10**6), "it has 1,000,000 bytes"),
    (FILE, lambda path: flip(path, 20), "do not match their checksum"),
    (FILE, lambda path: flip(path, path.stat().st_size * 2 // 3), "do not match their checksum"),
    (FILE, lambda path: flip(path, -1), "its checksums are not the manifest's"),
    (FILE, link_to_a_copy_outside, "leads out of the checkpoint's directory"),
    (FILE, pipe, "not a regular file"),
    (MANIFEST, Path.unlink, "is missing"),
    (MANIFEST, lambda path: os.truncate(path, 500), "does not match its checksum"),
    (MANIFEST, lambda path: flip(path, 700), "does not match its checksum"),
    (MANIFEST, lambda path: flip(path, 45), "does not match its checksum"),  # the version
    (MANIFEST, lambda path: flip(path, 3), "does not begin as a manifest"),
    (MANIFEST, lambda path: os.truncate(path, 2**36), "the limit is 134,217,728"),
    (MANIFEST, link_to_a_copy_outside, "leads out"),
    (MANIFEST, pipe, "not a regular file"),
    ("latest", lambda path: path.write_text(""), "is not a tag"),
    ("latest", lambda path: path.write_text("../whole/global_step1"), "is not a tag"),
    ("latest", lambda path: path.write_text(str(FORMAT_1)), "is not a tag"),
    ("latest", lambda path: path.write_text("gone"), "missing. Pass one of these.*global_step1"),
]


@on_ranks(2)
def test_damage_is_named_on_every_rank_before_anything_changes(tmp_path):
    this = Run(config(3, "bf16"))
    this.train(1)
    this.engine.save_checkpoint(tmp_path / "whole")
    this.train(1)
    before = this.state() | this.own_state()
    for number, (pattern, harm, message) in enumerate(DAMAGE):
        root = tmp_path / str(number)
        path = root / next((tmp_path / "whole").glob(pattern)).relative_to(tmp_path / "whole")
        if dist.get_rank() == 0:
            shutil.copytree(tmp_path / "whole", root)
            harm(path)
        dist.barrier()
        with pytest.raises(CheckpointError, match=f"{re.escape(str(path))}.*{message}"):
            this.engine.load_checkpoint(root)
        assert_identical(this.state() | this.own_state(), before)
    this.engine.load_checkpoint(tmp_path / "whole")
    assert this.engine.global_steps == 1


@on_ranks(2)
def test_a_flip_in_the_last_bytes_that_one_rank_reads(tmp_path):
    (engine := count(build(size=10**6))).save_checkpoint(tmp_path)
    path = next(tmp_path.glob(FILE))
    if dist.get_rank() == 0:
        flip(path, 3_500_000)
    with pytest.raises(CheckpointError, match=r"on rank 1.*bytes 3,407,872 to 3,670,016"):
        count(engine).load_checkpoint(tmp_path)
    assert counted(engine) == 2


@on_ranks(2)
def test_a_file_of_another_save_is_noticed(tmp_path):
    engine = build()
    for tag in "ab":
        count(engine).save_checkpoint(tmp_path, tag)
    if dist.get_rank() == 0:
        shutil.copy(*(next((tmp_path / tag).glob("*rank00001*")) for tag in "ab"))
    dist.barrier()
    with pytest.raises(CheckpointError, match="not the manifest's"):
        engine.load_checkpoint(tmp_path)


def test_any_flipped_bit_is_found(tmp_path):
    shutil.copytree(FORMAT_1, tmp_path, dirs_exist_ok=True)
    for path in tmp_path.iterdir():
        for place in (0, -1, *random.Random(0).sample(range(path.stat().st_size), 60)):
            flip(path, place)
            refused = pytest.raises(CheckpointError, match=path.name)
            with refused, closing(open_alone(tmp_path)) as checkpoint:
                checkpoint.verify(checkpoint.all_runs())
            flip(path, place)


@pytest.mark.parametrize("text", ["{}\n", "{}\r\n", "\ufeff{}", "  {} "])
def test_latest_as_an_editor_saves_it(tmp_path, text):
    shutil.copytree(FORMAT_1, tmp_path / "a tag")
    (tmp_path / "latest").write_text(text.format("a tag"), encoding="utf-8")
    assert open_alone(tmp_path).directory == tmp_path / "a tag"


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@on_ranks(1)
def test_loading_runs_no_code(tmp_path):
    engine, sprung = build(), tmp_path / "sprung"
    with mock.patch.object(objects, "decode"):  # or the save would refuse them
        engine.save_checkpoint(tmp_path, "client", {"x": Trap(sprung)})
        with mock.patch.object(Counter, "get_extra_state", lambda _: Trap(sprung)):
            engine.save_checkpoint(tmp_path, "extra")
    for tag in ("client", "extra"):
        with pytest.raises(CheckpointError, match="mkdir"):
            engine.load_checkpoint(tmp_path, tag)
    with pytest.raises(CheckpointError, match="mkdir"):
        get_fp32_state_dict_from_zero_checkpoint(tmp_path, "extra")
    assert not sprung.exists()


def test_bytes_never_become_pointers():
    class Forged:
        def __init__(self, *reduced):
            self.reduced = reduced

        def __reduce__(self):
            return self.reduced

    for forged in (
        Forged(objects.array, ("O", (1,), b"A" * 8)),
        Forged(np.ndarray, ((1,), "O", b"A" * 8)),
    ):
        with pytest.raises(ValueError, match=r"OBJECT array|needs numpy"):
            objects.decode(objects.encode(forged))


# Manifests with a right checksum and wrong contents


def fields():
    return json.loads(b"{" + (FORMAT_1 / manifest.NAME).read_bytes().partition(b"\n")[2])


def signed(rest, version=1):
    rest = rest if isinstance(rest, bytes) else json.dumps(rest).encode()[1:]
    start = f'{{"format": "zeroimpl checkpoint", "version": {version}, '
    return f'{start}"checksum": "{xxhash.xxh3_64_hexdigest(rest, seed=version)}",\n'.encode() + rest


def places(value, path=()):
    keys = (
        range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ()
    )
    for key in keys:
        yield (*path, key)
        yield from places(value[key], (*path, key))


def changed(tree, path, value):
    parent = tree
    for key in path[:-1]:
        parent = parent[key]
    if value is ...:
        del parent[path[-1]]
    else:
        parent[path[-1]] = value
    return tree


def read_all(text):
    with closing(Reader(FORMAT_1, text)) as reader:
        reader.verify(reader.all_runs())
        reader.training()
        for rank in range(reader.world_size):
            reader.own_state(rank)
        return {
            name: [entry.shaped(reader.read(series)) for series in entry.all_series()]
            for name, entry in reader.entries.items()
        }


GAIN = ("tensors", "gain")


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (("files", 0, "name"), "../../latest", "should match pattern"),
        (("files", 0, "name"), "/etc/0123456789ab-rank00000.safetensors", "should match pattern"),
        (("files", 0, "checked_bytes"), 2**62, "it has [0-9,]+ bytes, not"),
        (("files", 0, "objects", "training"), ..., "lists no training"),
        (("files",), [], "at least 1"),
        (("tensors",), {str(n): {} for n in range(1000)}, "at tensors.0.kind"),
        (("progress",), {str(n): 0 for n in range(1000)}, "1,005 of its fields are wrong"),
        ((*GAIN, "shape"), [1] * 65, "at most 64"),
        ((*GAIN, "order"), [0], "each dimension once"),
        ((*GAIN, "dtype"), "qint8", "no dtype of a plain tensor"),
        ((*GAIN, "values", "runs"), [], "do not make up its shape"),
        ((*GAIN, "values", "runs"), [[7, 0, 4]], "outside the files"),
        ((*GAIN, "values", "runs"), [[0, 10**9, 4]], "outside the files"),
        ((*GAIN, "values", "runs"), [[0, 0, 2], [0, 1, 2]], "overlap"),
        (("tensors", "embed.weight", "shape"), [2**40, 2**40], "too large"),
    ],
)
def test_a_manifest_past_its_limits(path, value, message):
    assert read_all(signed(fields()))["gain"][0].shape == ()
    with pytest.raises(CheckpointError, match=message):
        read_all(signed(changed(fields(), path, value)))


def test_a_later_version_or_deep_nesting():
    with pytest.raises(CheckpointError, match=r"format version 2.*Upgrade zeroimpl"):
        read_all(signed(fields(), version=2))
    with pytest.raises(CheckpointError, match="recursion limit"):
        read_all(signed(b'"tensors":' + b"[" * 10**6))


NUMBERS = st.sampled_from([-1, 0, 1, 2, 4, 4096, 2**31, 2**63 - 1, 2**64]) | st.integers(0, 30_000)
WORDS = st.sampled_from([*sorted(manifest.DTYPES), "buffer", "gain", "..", "\0"]) | st.text(
    max_size=4
)
VALUES = st.recursive(
    NUMBERS | WORDS | st.none() | st.booleans() | st.floats(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=2),
    max_leaves=4,
)


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(
    st.randoms(use_true_random=False),
    st.lists(NUMBERS | VALUES | st.just(...), min_size=1, max_size=3),
)
def test_fuzzed_fields_are_read_or_refused(chance, values):
    tree = fields()
    tree["tensors"] = {name: tree["tensors"][name] for name in ("gain", "embed.weight", "calls")}
    for value in values:
        changed(tree, chance.choice(list(places(tree))), value)
    with suppress(CheckpointError):
        tensors = read_all(signed(tree))
        for name, listed in tree["tensors"].items():
            assert tensors[name][0].shape == torch.Size(listed["shape"])


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 20_000), st.integers(0, 30), st.binary(max_size=8), st.booleans())
def test_fuzzed_bytes_are_read_or_refused(start, length, patch, sign):
    text = (FORMAT_1 / manifest.NAME).read_bytes()
    whole = text.partition(b"\n")[2] if sign else text
    start %= len(whole)
    broken = whole[:start] + patch + whole[start + length :]
    with suppress(CheckpointError):
        Reader(FORMAT_1, signed(broken) if sign else broken)
        assert sign or broken == text
