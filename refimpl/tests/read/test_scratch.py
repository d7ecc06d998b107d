"""The buffers that files are read into and written from."""

from anyshard._devices.host import Scratch


def test_a_buffer_lies_in_its_cache_line_as_its_file_offset_does():
    scratch = Scratch()
    for nbytes, offset in [(1, 0), (1, 63), (200, 0), (200, 127), (2**20, 311_320), (2**20, 0)]:
        buffer = scratch.take(nbytes, offset)
        assert (len(buffer), buffer.ctypes.data % 64) == (nbytes, offset % 64)
