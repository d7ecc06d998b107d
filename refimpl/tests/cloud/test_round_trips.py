"""What a distant bucket costs: round trips in series, and requests in flight."""

import itertools
import time
from functools import partial

import numpy as np
import pytest

import anyshard
from anyshard._devices.host import memory_of
from anyshard._layout.copies import packed_placement
from anyshard._read.save_reader import SaveReader
from anyshard._sources.source import in_batches, nbytes_of
from anyshard._state.matching import Target
from anyshard._storage.locations import open_store
from anyshard._write.prepare import PlainArrayFeed
from support.helpers import arange, assert_same, random_bits, refused, save_rows

TINY = {"a": random_bits((37, 11), "bfloat16"), "b": arange(100), "c": np.ones(3, np.float32)}


def assert_round_trips(proxy, most, work):
    """A busy machine can split a wave, but never join two, so the best try counts."""
    for quiet in (0.05, 0.2, 0.8):
        if len(waves := proxy.waves(work, quiet)) <= most:
            return
    pytest.fail("\n".join(str([each[:2] for each in wave]) for wave in waves))


def is_data(request):
    return "/c." in request.path and "/index." not in request.path


def test_a_tiny_save_takes_eight_round_trips_and_its_read_five(url, proxy):
    numbers = itertools.count()
    assert_round_trips(proxy, 8, lambda: anyshard.save(f"{url}/{next(numbers)}", TINY, threads=1))
    loaded = {name: np.zeros_like(array) for name, array in TINY.items()}
    assert_round_trips(proxy, 5, lambda: anyshard.open(f"{url}/0").load_into(loaded))
    for name, array in TINY.items():
        assert_same(loaded[name], array)


def test_the_writes_of_a_save_keep_the_order_of_the_protocol(url, proxy):  # WRI-7, COM-7
    waves = proxy.waves(lambda: anyshard.save(url, TINY), 0.03)
    save_id = anyshard.open(url).id
    sent_in = {
        each.path.partition("/step 1/")[2]: number
        for number, wave in enumerate(waves)
        for each in wave
        if each.method == "PUT"
    }
    assert sent_in.keys() == {"zarr.json", *(e.key for e in open_store(url).entries(save_id))}
    part = sent_in.pop(f"{save_id}/rank-00000/zarr.json")
    manifest, root = sent_in.pop(f"{save_id}/zarr.json"), sent_in.pop("zarr.json")
    assert max(sent_in.values()) < part < manifest and len(waves[part]) == 1
    (_,), (listing,), (_,) = waves[manifest:]
    assert (listing.method, "list-type" in listing.path, root) == ("GET", True, manifest + 2)


def test_a_commit_that_a_rival_finishes_between_its_first_reads(url, monkeypatch):
    save_id = save_rows(url, TINY, 1)
    kind, missed = type(open_store(url)), []
    read = kind.read

    def too_early(store, key, limit):
        if key == f"{save_id}/zarr.json" and not missed:
            missed.append(key)
            raise anyshard.Error("missing_object", "not yet")
        return read(store, key, limit)

    monkeypatch.setattr(kind, "read", too_early)
    anyshard.commit(url, save_id=save_id)
    assert missed


def test_a_rank_that_is_saved_already_sends_nothing(url, proxy):
    anyshard.save_part(url, TINY, rank=0, world_size=1, save_id="s")
    proxy.requests.clear()
    with refused("exists", "rank 0"):
        anyshard.save_part(url, TINY, rank=0, world_size=1, save_id="s")
    assert [each.method for each in proxy.requests] == ["GET"]


@pytest.mark.parametrize("keeps_more", [False, True])
def test_small_compressed_objects_are_fetched_once_for_many_batches(url, proxy, keeps_more):
    sparse = np.zeros(2**21, np.uint8)
    sparse[::97] = random_bits(sparse[::97].shape, "uint8")
    anyshard.save(url, {"w": sparse}, compression="zstd", chunk_bytes="64KiB", object_bytes="1MiB")
    proxy.requests.clear()
    reader, found = SaveReader(open_store(url)), bytearray()
    reader.kept.most_bytes = 2**20 * keeps_more
    for reads in in_batches([reader.catalog.tensors["w"]], 2**15 if keeps_more else 2**17):
        reader.read_regions(reads, buffer := memoryview(bytearray(nbytes_of(reads))))
        found += buffer
    assert (found == sparse.tobytes(), sum(map(is_data, proxy.requests))) == (True, 2)


def test_no_more_is_kept_than_was_allowed(url, proxy):
    anyshard.save(url, {"w": arange(2**14)}, object_bytes="16KiB")
    reader, buffer = SaveReader(open_store(url)), memoryview(bytearray(2**16))
    (reads,) = in_batches([reader.catalog.tensors["w"]], 2**16)
    reader.fetch_stored(
        40_000, [Target("w", packed_placement(reads[0][1], 4), memory_of(np.asarray(buffer)))]
    )
    assert buffer == arange(2**14).tobytes()
    ranges = [e.headers["range"] for e in proxy.requests if e.method == "GET" and is_data(e)]
    assert ranges.count(f"bytes=0-{2**14 + 4 + 20 - 1}") == 2  # of the four objects


@pytest.mark.parametrize("change", [-(2**19), -1, 1])
def test_an_object_of_another_size_is_refused_without_a_head(url, change):  # CORE-3
    store, save_id = open_store(url), anyshard.save(url, {"w": arange(2**18)})
    key = next(e.key for e in store.entries(save_id) if "int32" in e.key and "/c." in e.key)
    data = store.read(key, 2**21)
    store.swap(key, data, (data + b"0")[: len(data) + change])
    with refused("corrupt", "tensor 'w'", f"has {len(data) + change:,} bytes"):
        anyshard.open(url).read("w")


def most_in_flight(proxy, method, work):
    """The requests for data in the fullest wave."""
    waves = proxy.waves(work, 1)
    return max(sum(each.method == method and is_data(each) for each in wave) for wave in waves)


@pytest.mark.integration
@pytest.mark.parametrize(("object_mib", "expected"), [(1, 16), (6, 4)])
def test_one_thread_sends_as_many_objects_as_its_memory_holds(url, proxy, object_mib, expected):
    state = {"w": np.zeros((max(object_mib * 5, 16), 2**20), np.uint8)}
    save = partial(anyshard.save, url, state, threads=1, object_bytes=object_mib * 2**20)
    assert most_in_flight(proxy, "PUT", save) == expected


@pytest.mark.integration
@pytest.mark.parametrize("operation", ["load", "verify", "export", "reshard"])
def test_reads_are_sixteen_at_a_time(url, proxy, path, operation):
    state = {"w": np.zeros((2**13, 2**13), np.uint8)}
    anyshard.save(url, state, object_bytes="16MiB")  # So that only four requests are for indexes.
    work = {
        "load": lambda: anyshard.open(url).load_into(state),
        "verify": lambda: anyshard.verify(url),
        "export": lambda: anyshard.export(url, path, to="safetensors", everything=True),
        "reshard": lambda: anyshard.reshard(url, path, world_size=16, layout="fsdp2", fsync=False),
    }
    assert most_in_flight(proxy, "GET", work[operation]) >= 16


def test_objects_are_fed_once_and_by_no_more_threads_than_were_asked_for(url, monkeypatch):
    stream, feeding, seen = PlainArrayFeed.stream, [], []

    def watched(feed, batches):
        feeding.append(None)
        seen.append(len(feeding))
        time.sleep(0.005)
        yield from stream(feed, batches)
        feeding.pop()

    monkeypatch.setattr(PlainArrayFeed, "stream", watched)
    anyshard.save(url, {"w": arange(8, 256)}, threads=1, object_bytes=1024)
    assert seen == [1] * 8


def test_a_feed_that_fails_is_the_error_and_leaves_nothing(url):
    def progress(done, total):
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        anyshard.save(url, {"w": arange(8, 256)}, threads=1, object_bytes=1024, progress=progress)
    assert open_store(url).children() is None


def test_rows_are_fetched_once_for_all_their_columns(url, proxy):
    whole, columns = random_bits((256, 1024), "float32"), anyshard.Mesh(tp=4).split("tp", 1)
    anyshard.save(f"{url}/rows", {"w": whole})
    proxy.requests.clear()
    anyshard.reshard(f"{url}/rows", f"{url}/columns", layout={"w": columns})
    fetched = [each for each in proxy.requests if each.method == "GET" and is_data(each)]
    assert len(fetched) == 2  # the shard index, and the chunks
    assert_same(anyshard.open(f"{url}/columns").read("w"), whole)
