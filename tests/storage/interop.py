"""The Python half of the test in tests/tests/storage/python.rs: `interop.py write|check FOLDER`."""

import json
import sys
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors import deserialize, safe_open
from safetensors.numpy import save_file

INDEX = "model.safetensors.index.json"
METADATA = {"format": "pt", "note": 'é "quoted"\n'}
NUMPY_TYPES = ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8"]
OTHER_TYPES = [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]


def model() -> dict[str, Any]:
    random = np.random.default_rng(1)
    tensors = {"counting": np.arange(6, dtype="f4").reshape(2, 3)}
    for dtype in map(np.dtype, NUMPY_TYPES + OTHER_TYPES):
        for shape in [(), (0, 4), (7,), (5, 3, 1001)]:
            tensors[f"层.{dtype.name}.{shape}"] = np.array(random.integers(0, 100, shape), dtype)
    return tensors


def write(folder: Path) -> None:
    tensors = model()
    save_file(tensors, folder / "theirs.safetensors", METADATA)
    files = {name: f"model-0000{number % 2 + 1}-of-00002.safetensors" for number, name in enumerate(tensors)}
    (folder / "theirs").mkdir()
    for file in set(files.values()):
        part = {name: tensor for name, tensor in tensors.items() if files[name] == file}
        save_file(part, folder / "theirs" / file, METADATA)
    (folder / "theirs" / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": files}))


def check(folder: Path) -> None:
    tensors, theirs = model(), dict(deserialize((folder / "theirs.safetensors").read_bytes()))
    index = json.loads((folder / "ours" / INDEX).read_text())
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in tensors.values())
    sharded = {name: folder / "ours" / file for name, file in index["weight_map"].items()}
    assert len(set(sharded.values())) > 1
    for files in [sharded, dict.fromkeys(tensors, folder / "ours.safetensors")]:
        assert dict(item for file in set(files.values()) for item in deserialize(file.read_bytes())) == theirs
        for name, tensor in tensors.items():
            with safe_open(files[name], "numpy") as opened:
                assert opened.metadata() == METADATA
                if tensor.dtype not in OTHER_TYPES:
                    np.testing.assert_array_equal(opened.get_tensor(name), tensor, strict=True)
    print("both copies match")


if __name__ == "__main__":
    {"write": write, "check": check}[sys.argv[1]](Path(sys.argv[2]))
