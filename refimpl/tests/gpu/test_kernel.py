"""The batched copy kernel, against copies made one byte at a time."""

import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from anyshard._devices import intake
from anyshard._devices.cuda.copy_table import THREADS, encode
from anyshard._layout.copies import Copy
from support.helpers import REPOSITORY, assert_same, random_bits

# In a process of its own, because NVRTC has been seen never to return.
COMPILE = """
import sys
from cupy_backends.cuda.libs import nvrtc
from anyshard._devices.cuda.copy_table import kernel_source
try:
    nvrtc.getVersion()
except RuntimeError:
    sys.exit(3)
for architecture in ("sm_80", "sm_90"):
    program = nvrtc.createProgram(kernel_source(), "batched_copy.cu", [], [])
    options = ["-arch=" + architecture, "--std=c++11", "--ptxas-options=-v"]
    try:
        nvrtc.compileProgram(program, options)
    finally:
        print(nvrtc.getProgramLog(program))
    print("cubin", architecture, len(nvrtc.getCUBIN(program)))
print(nvrtc.getPTX(program).decode())
"""


def test_nvrtc_compiles_it_with_wide_accesses_and_no_spills(cupy, needed_in_ci):
    done = subprocess.run([sys.executable, "-c", COMPILE], capture_output=True, timeout=300)
    if done.returncode == 3:
        needed_in_ci("NVRTC is not installed")
    output = done.stdout.decode()
    assert done.returncode == 0, output + done.stderr.decode()
    assert re.findall(r"cubin (sm_\d+) [1-9]", output) == ["sm_80", "sm_90"]
    assert "warning" not in output
    assert set(re.findall(r"(\d+) bytes spill", output)) <= {"0"}
    assert re.search(r"\bld(\.global)?\.v2\.[ub]64", output)
    assert re.search(r"\bst(\.global)?\.v2\.[ub]64", output)


def addresses(start, shape, strides, width):
    result = np.array(start)
    for extent, stride in zip((*shape, width), (*strides, 1), strict=True):
        result = result[..., None] + np.arange(extent) * stride
    return result


def check(gpu, copies):
    """Run `copies` in one launch, between arrays that end with the last bytes used."""
    reads = [addresses(c.source, c.shape, c.source_strides, c.width) for c in copies]
    writes = [addresses(c.target, c.shape, c.target_strides, c.width) for c in copies]
    data = random_bits((max(each.max() for each in reads) + 1,), np.uint8, seed=1)
    expected = random_bits((max(each.max() for each in writes) + 1,), np.uint8, seed=2)
    arrays = gpu.put(data), gpu.put(expected)
    source, target = map(intake.writable, arrays)
    source.device.copy([(source, target, copy) for copy in copies])
    for read, write in zip(reads, writes, strict=True):
        expected[write] = data[read]
    assert_same(gpu.get(arrays[1]), expected)


@pytest.mark.parametrize("width", [1, 16, 24, 127, 128, 129, 1040, 16384 + 17])
def test_every_pair_of_alignments(gpu, width):
    room = (width // 16 + 3) * 16
    check(gpu, [Copy(n // 16, n * room + n % 16, width) for n in range(256)])


@st.composite
def strided(draw, shape, width, word, may_repeat):
    """A start and strides: gaps, any order of dimensions, and any of them backwards."""
    start, reach, strides = word * draw(st.integers(0, 17)), width, [0] * len(shape)
    for dim in draw(st.permutations(range(len(shape)))):
        if may_repeat and not draw(st.integers(0, 5)):
            continue
        stride = reach + word * draw(st.integers(0, 3))
        reach += (shape[dim] - 1) * stride
        strides[dim] = stride * draw(st.sampled_from([1, 1, -1]))
        start += (shape[dim] - 1) * max(-strides[dim], 0)
    return start, tuple(strides), word * 17 + reach


@st.composite
def plans(draw):
    copies, free = [], 0
    for _ in range(draw(st.integers(1, 5))):
        word = draw(st.sampled_from([1, 2, 4, 8, 16]))
        width = word * draw(st.integers(1, 9) | st.integers(120, 200))
        shape = tuple(draw(st.lists(st.integers(1, 6), max_size=3 if width > 200 else 5)))
        source, source_strides, _ = draw(strided(shape, width, word, may_repeat=True))
        target, target_strides, room = draw(strided(shape, width, word, may_repeat=False))
        copies.append(Copy(source, free + target, width, shape, source_strides, target_strides))
        free += -(-room // 16) * 16
    return copies


@settings(max_examples=150)
@given(copies=plans())
def test_any_strided_copies(gpu, copies):
    check(gpu, copies)


def transposed(rows, columns, width, planes=1, start=0, gap=0):
    """Planes of `rows` x `columns` into planes of `columns` x `rows`, with gaps after each line."""
    source_line, target_line = (columns + gap) * width, (rows + gap) * width
    strides = (rows * source_line, source_line, width), (columns * target_line, width, target_line)
    return Copy(start * width, start * width, width, (planes, rows, columns), *strides)


@pytest.mark.parametrize("width", [1, 2, 4, 8])
@pytest.mark.parametrize(
    ("rows", "columns", "more", "way"),
    [
        (128, 256, {}, 33),
        (272, 48, {"planes": 3, "start": 16, "gap": 16}, 33),
        (128, 256, {"start": 1}, 32),
        (128, 256, {"gap": 1}, 32),
        (131, 17, {"planes": 2}, 32),
        (16, 257, {}, 32),
    ],
    ids=str,
)
def test_transposed_copies_go_by_squares(gpu, width, rows, columns, more, way):
    copy = transposed(rows, columns, width, **more)
    assert encode([(0, 0, copy)]).data.view(np.int64)[4] == way
    check(gpu, [copy, Copy(0, 2**20, 40)])


@settings(max_examples=60)
@given(data=st.data(), width=st.sampled_from([1, 2, 4, 8]))
def test_any_permutation_of_long_dimensions(gpu, data, width):
    sides = st.sampled_from([16, 32, 80]) | st.integers(15, 70)
    shape = (data.draw(st.integers(1, 3)), data.draw(sides), data.draw(sides))
    source, target = (
        np.empty([shape[dim] for dim in order], f"u{width}").transpose(np.argsort(order))
        for order in (data.draw(st.permutations(range(3))) for _ in range(2))
    )
    check(gpu, [Copy(0, 0, width, shape, source.strides, target.strides)])


@pytest.mark.parametrize("width", [3, 4096, 4099])
def test_offsets_and_strides_beyond_32_bits(gpu, width):
    far, rows = 2**32 + 2**20, random_bits((2, width), np.uint8)
    large = gpu.cupy.ndarray((far + width,), np.uint8, gpu.cupy.cuda.alloc(far + width))
    there, back = gpu.put(rows), gpu.junk(rows.shape, np.uint8)
    first, middle, last = map(intake.writable, (there, large, back))
    first.device.copy([(first, middle, Copy(0, 0, width, (2,), (width,), (far,)))])
    assert_same(gpu.get(large[far:]), rows[1])
    first.device.copy([(middle, last, Copy(far, 0, width, (2,), (-far,), (width,)))])
    assert_same(gpu.get(back), rows[::-1].copy())


# With no pool, each array is an allocation of its own, which ends where its last byte does.
SANITIZED = """
import cupy
from support.gpu.backends import OnGpu
from gpu.test_kernel import Copy, check, transposed
cupy.cuda.set_allocator(None)
for width in (1, 2, 4, 8):
    for rows, columns in ((144, 272), (131, 77)):
        check(OnGpu(cupy), [transposed(rows, columns, width, planes=2)])
for width in (1, 6, 24, 48, 129, 1040, 16401):
    for start in (0, 1, 4, 15):
        check(OnGpu(cupy), [Copy(start, 0, width), Copy(0, 2**15 + start, width)])
"""


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tool", "verdict"), [("memcheck", "SUMMARY: 0 errors"), ("racecheck", "SUMMARY: 0 hazards")]
)
def test_compute_sanitizer_finds_nothing(tool, verdict):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("compute-sanitizer, of the CUDA toolkit, is not installed")
    folders = os.pathsep.join([str(REPOSITORY / "refimpl/tests"), *sys.path])
    done = subprocess.run(
        ["compute-sanitizer", "--tool", tool, sys.executable, "-c", SANITIZED],
        env=os.environ | {"PYTHONPATH": folders},
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert (done.returncode, verdict in done.stdout) == (0, True), done.stdout + done.stderr


def test_units_beyond_32_bits(simulated):
    source, target = simulated.put(np.uint8([1, 2, 3])), simulated.put(np.uint8([0, 0, 0]))
    table = encode([(source.data.ptr, target.data.ptr, Copy(0, 0, 1, (3, 2**31), (1, 0), (1, 0)))])
    resident = simulated.put(table.data)
    last = range(table.tiles - 1, table.tiles)
    simulated.simulator.run_blocks(last, THREADS, resident.data.ptr, 1)
    assert simulated.get(target).tolist() == [0, 0, 3]


@pytest.mark.parametrize(
    ("copy", "word"),
    [
        (Copy(32, 64, 4096), 16),
        (Copy(8, 64, 64), 8),
        (Copy(0, 0, 64, (5,), (68,), (64,)), 4),
        (Copy(0, 0, 64, (5,), (64,), (-66,)), 2),
        (Copy(0, 0, 7), 1),
        (Copy(2, 0, 4096), 0),  # realigned, 16 bytes at a time
    ],
)
def test_the_widest_word_is_chosen(copy, word):
    assert encode([(512, 1024, copy)]).data.view(np.int64)[4] == word
