"""Stopping a trial's script where it comes to save.

Skipping the save would be less safe: the script might go on to delete its older checkpoints.
"""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from pathlib import Path
from typing import Any

from zeroimpl.compat.alias import AfterImport
from zeroimpl.tools.tune.messages import RecordWriter

_SAVERS = {
    "zeroimpl.engine.checkpoints": """CheckpointMethods.save_checkpoint
        CheckpointMethods.save_16bit_model CheckpointMethods.save_fp16_model""",
    "transformers.trainer": "Trainer._save_checkpoint Trainer.save_model Trainer.save_state "
    "Trainer.push_to_hub",
    "transformers.modeling_utils": "PreTrainedModel.save_pretrained",
    "peft.peft_model": "PeftModel.save_pretrained",
    "accelerate.accelerator": "Accelerator.save_state Accelerator.save_model",
    "lightning.pytorch.trainer.trainer": "Trainer.save_checkpoint",
    "pytorch_lightning.trainer.trainer": "Trainer.save_checkpoint",
    "lightning.fabric.fabric": "Fabric.save",
    "torch.distributed.checkpoint.state_dict_saver": "save async_save",
}
_WRITERS = {"torch.serialization": ("save", "f"), "safetensors.torch": ("save_file", "filename")}
"""These also write caches while a script prepares. The file is their second argument."""
_WEIGHTS = (".bin", ".ckpt", ".distcp", ".pt", ".pth", ".safetensors")


class Guards:
    """Wraps the libraries' functions that save, and audits deletions of the user's weights."""

    def __init__(self, writer: RecordWriter, began: float) -> None:
        self._writer, self._began = writer, began

    def install(self, imports: AfterImport) -> None:
        for module, names in _SAVERS.items():
            for name in names.split():
                imports.add(module, partial(self._guard, name, None))
        for module, (name, argument) in _WRITERS.items():
            imports.add(module, partial(self._guard, name, argument))
        sys.addaudithook(self._audit)

    def _guard(self, path: str, argument: str | None, module: Any) -> None:
        owner, _, name = path.rpartition(".")
        holder = getattr(module, owner, None) if owner else module
        original: Callable[..., Any] | None = getattr(holder, name, None)
        if original is None:
            return

        @wraps(original)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            if argument is None:
                self._writer.stop("saves", what=f"calls {path}")
            self._check_write(args[1] if len(args) > 1 else kwargs.get(argument))
            return original(*args, **kwargs)

        setattr(holder, name, guarded)

    def _check_write(self, file: Any) -> None:
        if isinstance(file, str | os.PathLike):
            in_training = self._writer.trains and os.getpid() == self._writer.pid
            if in_training or self._is_the_users(file):
                self._writer.stop("saves", what=f"writes {file}")

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Catch a script that deletes or moves old weights first, or opens the file itself."""
        if event == "open" and arguments[2] & os.O_TRUNC:
            self._keep("overwrites", arguments[0])
        elif event == "os.remove" and arguments[1] == -1:  # or the name is within another folder
            self._keep("deletes", arguments[0])
        elif event == "os.rename":
            self._keep("moves", arguments[0], with_contents=True)
            self._keep("overwrites", arguments[1])
        elif event == "shutil.rmtree":
            self._keep("deletes", arguments[0], with_contents=True)

    def _keep(self, verb: str, name: Any, with_contents: bool = False) -> None:
        if isinstance(name, int):
            return
        path = Path(os.fsdecode(name))
        for file in path.rglob("*") if with_contents and os.path.isdir(path) else [path]:
            if file.suffix in _WEIGHTS and self._is_the_users(file):
                self._writer.stop("saves", what=f"{verb} {path}")

    def _is_the_users(self, file: str | os.PathLike[str]) -> bool:
        with suppress(OSError):
            return os.path.getmtime(file) < self._began
        return False
