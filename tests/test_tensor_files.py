"""Files written in parts, against the library that reads them."""

import pytest
import safetensors.torch
import torch

from normalworld.model.tensor_files import Parts, safetensors_file


def test_the_library_reads_every_kind_and_shape_of_tensor(tmp_path):
    values = torch.randn(700, 601, generator=torch.Generator().manual_seed(0))
    tensors = {
        "odd bytes": (values[0] * 30).to(torch.int8),
        "pixels": (values[:3] > 0).byte(),
        "in several chunks, transposed": values.T,
        "half": values[1].half(),
        "scalar": values[0, 0],
        "empty": values[:0],
        "größe": torch.arange(5),
    }
    path = tmp_path / "file.safetensors"
    path.write_bytes(b"".join(safetensors_file({name: Parts.of(each) for name, each in tensors.items()})))
    for loaded in safetensors.torch.load_file(path), safetensors.torch.load(path.read_bytes()):
        torch.testing.assert_close(loaded, tensors, rtol=0, atol=0)


@pytest.mark.parametrize("held", [torch.bfloat16, torch.float32])
def test_parts_are_stored_as_one_tensor_of_another_precision(held):
    values = torch.arange(24).view(2, 3, 4)
    data = b"".join(safetensors_file({"all": Parts(values.shape, torch.float16, values.to(held).unbind())}))
    torch.testing.assert_close(safetensors.torch.load(data), {"all": values.half()}, rtol=0, atol=0)
