"""Records how cuBLAS takes the chunked rule's FP32 products on this GPU.

    python scripts/record_cublas.py [--out ROOT]

It writes src/gdn/cublas_tables.hpp, in a minute or two. kernels/arith/products.hpp explains the
two things that are recorded: how a lone matrix is split, and which batches keep a -0.
"""

import argparse
import itertools
import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from cuda.bindings import driver

SIZES = (64, 96, 128, 192, 256)
CHUNK = 64
LARGEST_BATCH = 65535
# Whether the left and the right operand are stored by columns.
LAYOUTS = {
    "rows_rows": (False, False),
    "columns_rows": (True, False),
    "rows_columns": (False, True),
    "columns_columns": (True, True),
}
# The terms in a slice, and the number of chains that the slices are dealt to, for a given depth.
SPLITS: dict[str, Callable[[int], tuple[int, int]]] = {
    "one": lambda depth: (depth, 1),
    "s32": lambda depth: (32, depth // 32),
    "s64": lambda depth: (64, max(depth // 64, 1)),
    "by4": lambda depth: (8, 4),
    "by5": lambda depth: (8, 5),
}


@dataclass(frozen=True)
class Product:
    layout: str
    rows: int
    cols: int
    depth: int

    def operands(self, count: int) -> list[torch.Tensor]:
        """Uninitialised."""
        shapes = ((self.rows, self.depth), (self.depth, self.cols))
        return [
            torch.empty(count, *shape[::-1], device="cuda").mT
            if by_columns
            else torch.empty(count, *shape, device="cuda")
            for shape, by_columns in zip(shapes, LAYOUTS[self.layout], strict=True)
        ]


def split_product(a: torch.Tensor, b: torch.Tensor, terms: int, chains: int) -> torch.Tensor:
    """A product in FP64 is exact, so it stands in for a fused multiply-add."""
    sums = a.new_zeros(chains, a.shape[0], b.shape[1])
    for k in range(a.shape[1]):
        chain = sums[k // terms % chains]
        chain.copy_(a[:, k, None].double() * b[k].double() + chain)
    return sum(sums, start=torch.zeros_like(sums[0]))


def lone_split(product: Product) -> str:
    a, b = product.operands(LARGEST_BATCH + 1)
    a[-1].normal_()
    b[-1].normal_()
    left, right, result = a[-1, :2].cpu(), b[-1].cpu(), (a @ b)[-1, :2].cpu()
    for name, split in SPLITS.items():
        if torch.equal(split_product(left, right, *split(product.depth)), result):
            return name
    raise ValueError(f"{product}: none of the splits {list(SPLITS)} gives cuBLAS's bits")


def checked(answer: tuple[driver.CUresult, ...]) -> Sequence[object]:
    if answer[0] != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"the CUDA driver answered {answer[0]}")
    return answer[1:]


def kernel_names(launch: Callable[[], object]) -> Iterator[bytes]:
    """Of the kernels that `launch` would run. Capturing them is much faster than running them."""
    stream = torch.cuda.current_stream().cuda_stream
    relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    checked(driver.cuStreamBeginCapture(stream, relaxed))
    launch()
    (graph,) = checked(driver.cuStreamEndCapture(stream))
    _, count = checked(driver.cuGraphGetNodes(graph))
    for node in checked(driver.cuGraphGetNodes(graph, count))[0]:
        (parameters,) = checked(driver.cuGraphKernelNodeGetParams(node))
        yield checked(driver.cuFuncGetName(parameters.func))[0]
    checked(driver.cuGraphDestroy(graph))


def keeping_ranges(product: Product) -> list[tuple[int, int]]:
    """The batch sizes that go to a CUTLASS kernel. Of cuBLAS's kernels, only those keep a -0."""
    torch.cuda.set_stream(torch.cuda.Stream())
    torch.cuda.empty_cache()
    a, b = product.operands(LARGEST_BATCH)
    c = a @ b  # cuBLAS sets itself up outside the capture

    def keeps(count: int) -> bool:
        (name,) = kernel_names(lambda: torch.bmm(a[:count], b[:count], out=c[:count]))
        return b"cutlass" in name

    # A range ends where a wave of blocks fills the GPU's 12 x 11 multiprocessors.
    samples = [*range(2, 1024), *range(1034, LARGEST_BATCH, 11), LARGEST_BATCH]
    edges, keeping = [], False
    for below, count in itertools.pairwise([1, *samples]):
        if keeps(count) != keeping:
            keeping = not keeping
            edges.append(next(n for n in range(below + 1, count + 1) if keeps(n) == keeping))
    edges += [LARGEST_BATCH + 1] * keeping
    return [(first, end - 1) for first, end in zip(edges[::2], edges[1::2], strict=True)]


def square(name: str, comment: str, split_of: Callable[[str, int, int], str]) -> list[str]:
    lines = [f"/// {comment}", f"inline constexpr SplitTable {name}{{{{"]
    for layout in LAYOUTS:
        rows = [", ".join(split_of(layout, i, j) for j in SIZES) for i in SIZES]
        lines += [f"    {{{{  // {layout}", *(f"        {{{row}}}," for row in rows), "    }},"]
    return [*lines, "}};", ""]


def header(splits: dict[Product, str], ranges: dict[Product, list[tuple[int, int]]]) -> str:
    rows = [
        f"    {{Layout::{p.layout}, {p.rows}, {p.cols}, {first}, {last}}},"
        for p, found in ranges.items()
        for first, last in found
    ]
    lines = [
        "// Written by scripts/record_cublas.py. A table's two axes run through `measured_sizes`.",
        "#pragma once\n",
        '#include "src/gdn/cublas.hpp"\n',
        "namespace lastbit::cublas {\n",
        "using enum SplitKind;\n",
        "// clang-format off",
        *square(
            "splits_of_64_rows",
            "A lone [64, depth] times [depth, cols], by depth and then by cols.",
            lambda layout, depth, cols: splits[Product(layout, CHUNK, cols, depth)],
        ),
        *square(
            "splits_of_depth_64",
            "A lone [rows, 64] times [64, cols], by rows and then by cols.",
            lambda layout, rows, cols: splits[Product(layout, rows, cols, CHUNK)],
        ),
        "/// The batches of [rows, 64] times [64, cols] that keep a -0.",
        "inline constexpr auto keeping_batches = std::to_array<Batches>({",
        *rows,
        "});",
        "// clang-format on\n",
        "}  // namespace lastbit::cublas\n",
    ]
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1])
    root = parser.parse_args().out
    squares = list(itertools.product(LAYOUTS, SIZES, SIZES))
    of_64_rows = [Product(layout, CHUNK, cols, depth) for layout, depth, cols in squares]
    of_depth_64 = [Product(layout, rows, cols, CHUNK) for layout, rows, cols in squares]
    # Only the state's update can pass a -0 on, and no profile stores both its operands by rows.
    updates = [product for product in of_depth_64 if product.layout != "rows_rows"]
    with multiprocessing.Pool(2) as pool:  # each needs up to 26 GB of the GPU
        ranges = dict(zip(updates, pool.map(keeping_ranges, updates, 1), strict=True))
    splits = {product: lone_split(product) for product in of_64_rows + of_depth_64}
    (root / "src/gdn/cublas_tables.hpp").write_text(header(splits, ranges))
    print(f"recorded on {torch.cuda.get_device_name()} with torch {torch.__version__}")


if __name__ == "__main__":
    main()
