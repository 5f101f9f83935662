"""Times loading a model onto GPU 0, by Fanfold and by `safetensors.torch.load_file`.

    load_on_gpu.py STORAGE_BENCH FOLDER [--layers N] [--device DEVICE]

It prints rows of what, target, verdict and figure, with tabs between them.
"""

import argparse
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

ROUNDS = 3
TARGET = 2
# A layer of a model of eight billion parameters: 436 MB in bf16.
LAYER = [(4096, 4096)] * 2 + [(1024, 4096)] * 2 + [(14336, 4096)] * 2 + [(4096, 14336), (4096,), (4096,)]


def prepare(path: Path, is_cold: bool) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
        if is_cold:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        while not is_cold and file.read(1 << 24):
            pass


def time_peer(path: Path, device: str) -> tuple[float, int]:
    """The seconds, and the sum of all bytes. Like Fanfold, it starts with no memory in its pool."""
    torch.cuda.empty_cache()
    torch.zeros(1, device=device).item()
    started = time.perf_counter()
    tensors = load_file(path, device=device)
    torch.zeros(1, device=device).item()
    seconds = time.perf_counter() - started
    return seconds, sum(int(tensor.view(torch.uint8).sum()) for tensor in tensors.values())


def compare(bench: str, path: Path, device: str, is_cold: bool) -> None:
    ratios, rates = [], []
    for _ in range(ROUNDS):
        prepare(path, is_cold)
        seconds, total, route = subprocess.check_output([bench, "--gpu", path], text=True).split(" ", 2)
        prepare(path, is_cold)
        peer_seconds, peer_total = time_peer(path, device)
        if int(total) != peer_total:
            raise SystemExit("the two loaded different bytes")
        ratios.append(peer_seconds / float(seconds))
        rates.append(path.stat().st_size / float(seconds) / 1e9)
    ratio = statistics.median(ratios)
    what, verdict = (
        "load a model, " + ("cold" if is_cold else "cached"),
        "met" if ratio >= TARGET else "missed",
    )
    figure = f"{ratio:.2f}x, {statistics.median(rates):.2f} GB/s, by {route.strip()}"
    print(what, f"{TARGET}x load_file", verdict if device != "cpu" else "not run", figure, sep="\t")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bench")
    parser.add_argument("folder")
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--device", default="cuda:0", help="the peer's; cpu only tries this script out")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        path, shapes = Path(folder) / "model.safetensors", enumerate(LAYER * arguments.layers)
        save_file(
            {
                f"w{n}": torch.rand(shape, dtype=torch.bfloat16, device=arguments.device)
                for n, shape in shapes
            },
            path,
        )
        for is_cold in [True, False]:
            compare(arguments.bench, path, arguments.device, is_cold)


if __name__ == "__main__":
    main()
