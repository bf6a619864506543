"""The clients' own sequence parallelism gives, under the alias, what one process gets unsplit."""

import pytest
import safetensors.torch
import torch
from aliased import job
from paths import SUPPORT
from tiers import slow

SCRIPT = SUPPORT / "clients" / "with_ulysses.py"
FLAGS = """
    --use_cpu --max_steps 6 --logging_steps 1 --report_to none --disable_tqdm 1 --optim sgd
    --learning_rate 0.1 --per_device_train_batch_size 2 --per_device_eval_batch_size 1
    --save_strategy steps --save_steps 3 --bf16 0 --eval_strategy steps --eval_steps 4
"""


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pretrained")
    job(SUPPORT / "clients" / "make_model.py", folder, ranks=0)
    job(SCRIPT, "make", folder, 0, ranks=0)
    return folder


def assert_alike(found, plain):
    for key in ("loss", "grad_norm", "eval_loss"):
        ours, theirs = ([e[key] for e in run["history"] if key in e] for run in (found, plain))
        assert ours == pytest.approx(theirs, rel=1e-4), key
    torch.testing.assert_close(found["weights"], plain["weights"], rtol=1e-4, atol=1e-5)
    assert found["engine"]["stats"].model_bytes > 0


@pytest.mark.parametrize(
    ("client", "stage"), [("accelerate", 3), slow("trainer", 3), slow("sft", 2)]
)
def test_a_client_gets_its_unsplit_losses_and_weights(client, stage, pretrained, tmp_path):
    """The trainers also evaluate, begin a second epoch, save, and resume within an epoch."""

    def run(name, *more, ranks=2):
        flags = (*FLAGS.split(), "--output_dir", tmp_path / name, *more)
        return job(SCRIPT, client, pretrained, stage, *flags, ranks=ranks)[0]

    plain, split = run("plain", ranks=0), run("split")
    assert sum("loss" in entry for entry in plain["history"]) >= 4
    assert_alike(split, plain)
    if client != "accelerate":
        saved = safetensors.torch.load_file(tmp_path / "split" / "model.safetensors")
        assert all(torch.equal(saved[name], weight) for name, weight in split["weights"].items())
    if client == "trainer":
        checkpoint = tmp_path / "split" / "checkpoint-3"
        assert_alike(run("resumed", "--resume_from_checkpoint", checkpoint), plain)
