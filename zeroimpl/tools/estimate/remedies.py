"""The changes to a job that leave fewer activations on a rank, from the cheapest to the dearest."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from zeroimpl.config import ConfigError
from zeroimpl.config.tiling import Tiling
from zeroimpl.tiling.layers import find_tiled_layers
from zeroimpl.tools.estimate import configs
from zeroimpl.tools.estimate.job import EstimateJob
from zeroimpl.tools.estimate.models import quietly
from zeroimpl.tools.estimate.rows import Estimator
from zeroimpl.tools.estimate.sequences import larger_sequence_sizes


class Remedy(NamedTuple):
    flag: str
    """Of the command. Of several remedies with the same flag, only the last counts."""
    apply: Callable[[EstimateJob], EstimateJob]
    value: int | None = None

    def __str__(self) -> str:
        return self.flag if self.value is None else f"{self.flag} {self.value}"


def remedies_for(estimator: Estimator, smaller_batch: bool = False) -> Iterator[Remedy]:
    """Yield those that suit the model and the cluster, and that the job does not have yet."""
    model, job, config = estimator.model, estimator.job, estimator.config
    if model.can_checkpoint and not job.checkpointing:
        yield Remedy("--checkpointing", partial(replace, checkpointing=True))
    if not config.zeroimpl.tiling.enabled and _can_tile(estimator):
        yield Remedy("--tiling", _to_config(configs.with_tiling))
    if smaller_batch and estimator.micro_batch > 1:
        one = {configs.MICRO_BATCH: 1, "train_batch_size": None}
        yield Remedy("--micro-batch", _to_config(lambda base: base | one), 1)
    ranks = job.cluster.ranks
    with quietly():
        sizes = larger_sequence_sizes(model.module, config.sequence_parallel_size, ranks)
    for size in sizes:
        change = partial(configs.with_sequence_size, size=size, ranks=ranks)
        yield Remedy("--sequence-size", _to_config(change), size)
    if model.can_checkpoint and job.cluster.on_gpus and not job.offloads_checkpoints(config):
        yield Remedy("--cpu-checkpointing", _with_checkpoints_on_host)


def with_remedies(estimator: Estimator, remedies: Iterable[Remedy]) -> Estimator:
    job = estimator.job
    for remedy in remedies:
        job = remedy.apply(job)
    return estimator.of(job)


def added(remedies: Iterable[Remedy], remedy: Remedy) -> list[Remedy]:
    return [*(other for other in remedies if other.flag != remedy.flag), remedy]


def _to_config(change: Callable[..., dict[str, Any]]) -> Callable[[EstimateJob], EstimateJob]:
    return lambda job: replace(job, base=change(job.base))


def _with_checkpoints_on_host(job: EstimateJob) -> EstimateJob:
    return replace(job, base=configs.with_cpu_checkpointing(job.base), checkpointing=True)


def _can_tile(estimator: Estimator) -> bool:
    try:
        with quietly():
            find_tiled_layers(estimator.model.module, Tiling(enabled=True))
    except ConfigError:
        return False
    return True
