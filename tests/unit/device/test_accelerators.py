"""`Cuda` on a driver that only records its calls."""

from unittest import mock

import torch

from zeroimpl.device.accelerators import Cuda


def test_a_thread_changes_streams_only_while_the_ranks_gpu_is_current():
    driver, where = mock.MagicMock(), torch.device("cuda", 3)
    device = Cuda(where, driver)
    driver.reset_mock()
    with device.using(device.inbound):
        pass
    assert driver.device.call_args == mock.call(where)
    assert [call[0] for call in driver.mock_calls if "__" in call[0]] == [
        "device().__enter__",
        "stream().__enter__",
        "stream().__exit__",
        "device().__exit__",
    ]
