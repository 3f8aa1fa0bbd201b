"""The checkpoint format of PyTorch 1.5 and older, tested on files that PyTorch writes."""

import pickle
from collections import OrderedDict
from pathlib import Path

import pytest
import torch

from thirdeye import ThirdEyeError
from thirdeye.specialists.core.legacy_checkpoints import STORAGE_DTYPES
from thirdeye.specialists.core.weights import read_checkpoint

CHECKPOINT_PATH = Path("legacy.pth")


def save_legacy_checkpoint(content):
    torch.save(content, CHECKPOINT_PATH, _use_new_zipfile_serialization=False)


@pytest.mark.parametrize("dtype", STORAGE_DTYPES.values())
def test_tensors_round_trip(dtype):
    base = (5 * torch.rand(4, 5, 6, generator=torch.Generator().manual_seed(0))).to(dtype)
    state_dict = OrderedDict(base=base, view=base[1:, ::2].mT, scalar=base[0, 0, 0].clone(), empty=base.new_zeros(0))
    network = torch.nn.BatchNorm2d(3)
    content = {"state_dict": state_dict, "network": network.state_dict(), "weight": network.weight, "epoch": 3}
    save_legacy_checkpoint(content)
    torch.testing.assert_close(read_checkpoint(CHECKPOINT_PATH), content, rtol=0, atol=0)


def test_does_not_execute_pickled_code():
    class FileCreator:
        def __reduce__(self):
            return open, ("created", "w")

    save_legacy_checkpoint({"weight": torch.ones(2), "other": FileCreator()})
    with pytest.raises(ThirdEyeError, match=CHECKPOINT_PATH.name) as error_info:
        read_checkpoint(CHECKPOINT_PATH)
    assert isinstance(error_info.value.__cause__, pickle.UnpicklingError)
    assert not Path("created").exists()


def test_rejects_file_truncated_at_any_offset():
    save_legacy_checkpoint({"a": torch.ones(7), "b": torch.ones(3, 2)})
    content = CHECKPOINT_PATH.read_bytes()
    for length in range(len(content)):
        CHECKPOINT_PATH.write_bytes(content[:length])
        with pytest.raises(ThirdEyeError, match=CHECKPOINT_PATH.name):
            read_checkpoint(CHECKPOINT_PATH)
