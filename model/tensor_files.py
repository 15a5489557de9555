"""Writing safetensors files a part at a time.

The library wants each tensor whole, and copies it twice more, or else writes a file that only its owner can
read. For a model's hundreds of megabytes, that fresh memory takes three times as long as the writing.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

Chunks = Iterable[bytes]

_CHUNK_BYTES = 2**19
_NAMES = {
    torch.float32: "F32",
    torch.float16: "F16",
    torch.int64: "I64",
    torch.int8: "I8",
    torch.uint8: "U8",
}


class Parts(NamedTuple):
    """A tensor, as parts on any device and in any precision whose values follow each other."""

    shape: Sequence[int]
    dtype: torch.dtype
    parts: Sequence[Tensor]

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        return cls(tensor.shape, tensor.dtype, tensor.flatten().split(_CHUNK_BYTES // tensor.itemsize))


def safetensors_file(tensors: Mapping[str, Parts]) -> Iterator[bytes]:
    # The widest come first, so that each lies at a multiple of its width.
    ordered, entries, end = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize), {}, 0
    for name, (shape, dtype, parts) in ordered:
        start, end = end, end + dtype.itemsize * sum(map(torch.numel, parts))
        entries[name] = {"dtype": _NAMES[dtype], "shape": list(shape), "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    yield len(header).to_bytes(8, "little") + header
    for _, (_, dtype, parts) in ordered:
        for part in parts:
            # Torch is twice as quick from bfloat16 to float16 by way of float32.
            yield (part.float() if part.dtype == torch.bfloat16 else part).to("cpu", dtype).numpy().tobytes()
