"""The step updates one unit at a time, and reads offloaded tiles ahead across units."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from models import square_loss, stack
from oracle import Twins, config
from ranks import on_ranks
from stores import offloaded

from zeroimpl.optim.step import Stepper
from zeroimpl.optim.tiles import Tile


@pytest.mark.parametrize(("stage", "store"), [(1, "device"), (3, "nvme")])
@on_ranks(2)
def test_another_thread_can_update_a_unit(stage, store):
    update_unit = torch.no_grad()(Stepper.update_unit)
    with ThreadPoolExecutor(1) as pool:

        def on_a_thread(*arguments):
            pool.submit(update_unit, *arguments).result()

        with mock.patch.object(Stepper, "update_unit", on_a_thread):
            Twins(stack(2), offloaded(config(stage), store)).train(square_loss, steps=2)


@on_ranks(2)
def test_later_units_are_read_while_the_first_is_updated():
    twins, units_opened = Twins(stack(3), offloaded(config(3), "nvme")), []
    real_wait = Tile.wait

    def wait(tile):
        units_opened.append(len({call.args[1].unit for call in opened.call_args_list}))
        return real_wait(tile)

    with (
        mock.patch.object(Tile, "__init__", autospec=True, side_effect=Tile.__init__) as opened,
        mock.patch.object(Tile, "wait", wait),
    ):
        twins.train(square_loss, steps=1)
    assert units_opened[0] > 1
