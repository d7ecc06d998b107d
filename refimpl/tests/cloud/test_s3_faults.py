"""Failed requests, time-outs and lost replies."""

import random
import signal
import threading
import time
from collections import Counter

import pytest

import anyshard
from anyshard._storage import cloud, connection
from anyshard._storage.locations import open_store
from support.helpers import arange, assert_same, random_bits, refused, save_rows
from support.proxy import Fault

OLD, NEW = arange(50), arange(50) + 1
FOR_EVER = 10**6
DEFAULT_RETRIES = cloud.RETRIES


def puts(ending):
    return lambda request: request.method == "PUT" and request.path.endswith(ending)


def reads_data(request):
    return request.method == "GET" and "int32" in request.path and "/c." in request.path


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setenv("AWS_TIMEOUT", "1s")


def assert_only(url, array):
    checkpoint = anyshard.open(url)
    assert_same(checkpoint.read("w"), array)
    assert open_store(url).children() == [checkpoint.id, "zarr.json"]


@pytest.mark.parametrize("seed", range(3))
def test_a_third_of_all_requests_fail(url, proxy, seed):
    chance, failures = random.Random(seed), Counter()

    def choose(request):
        if chance.random() < 1 / 3 and failures[request[:2]] < 3:
            failures[request[:2]] += 1
            return Fault(chance.choice([500, 502, 503, 429, "drop"]), lands=chance.random() < 0.5)
        return None

    proxy.choose = choose
    save_rows(url, {"w": OLD}, 2)
    save_rows(url, {"w": NEW}, 2, overwrite=True)
    anyshard.verify(url)
    assert_only(url, NEW)
    assert len(proxy.spoiled) > 15


@pytest.mark.parametrize("reply", [503, "drop", "stall"])
@pytest.mark.parametrize("step", ["part", "manifest", "first root", "next root"])
def test_a_conditional_write_lands_and_its_reply_is_lost(url, proxy, impatient, step, reply):
    if step == "next root":
        anyshard.save(url, {"w": OLD})
    folder = {"part": "rank-00000", "manifest": "/s"}.get(step, "step 1")
    proxy.spoil(puts(f"{folder}/zarr.json"), Fault(reply, lands=True))
    anyshard.save_part(url, {"w": NEW}, rank=0, world_size=1, save_id="s")
    anyshard.commit(url, save_id="s", overwrite=step == "next root")
    assert len(proxy.spoiled) == 1
    assert_only(url, NEW)


@pytest.mark.parametrize("reply", [409, "stall"])
def test_a_create_that_did_not_land_is_sent_again(url, proxy, impatient, reply):
    """S3 answers 409 to a write that met another in flight, whether or not that one succeeds."""
    proxy.spoil(lambda each: each.method == "PUT" and "declaration" in each.path, Fault(reply))
    anyshard.save(url, {"w": NEW})
    assert len(proxy.spoiled) == 1
    anyshard.verify(url)


@pytest.mark.parametrize("lands", [False, True])
def test_the_store_goes_silent_at_the_commit(url, proxy, lands):
    """The caller cannot know which it was, so both saves are kept and it can commit again."""
    anyshard.save(url, {"w": OLD})

    def choose(request):
        if proxy.spoiled:
            return Fault(503)
        return Fault(503, lands) if puts("step 1/zarr.json")(request) else None

    proxy.choose = choose
    save_id = save_rows(url, {"w": NEW}, 2, commit=False)
    with refused("storage", "503", f"{url}/zarr.json"):
        anyshard.commit(url, save_id=save_id, overwrite=True)
    proxy.choose = lambda request: None
    assert_same(anyshard.open(url).read("w"), NEW if lands else OLD)
    anyshard.commit(url, save_id=save_id, overwrite=True)
    anyshard.gc(url, min_age=0)
    assert_only(url, NEW)


@pytest.mark.parametrize("reply", [500, "drop", "stall", "cut"])
def test_a_read_is_retried(url, proxy, impatient, reply):
    anyshard.save(url, {"w": NEW})
    proxy.spoil(reads_data, Fault(reply))
    assert_same(anyshard.open(url).read("w"), NEW)
    assert len(proxy.spoiled) == 1


@pytest.mark.parametrize("reply", [500, 403, "cut"])
def test_a_read_that_keeps_failing_names_the_tensor(url, proxy, reply):
    anyshard.save(url, {"w": NEW})
    proxy.spoil(reads_data, Fault(reply), FOR_EVER)
    with refused("storage", "tensor 'w'", "c.0"):
        anyshard.open(url).read("w")


def test_a_write_that_keeps_failing_leaves_the_old_checkpoint(url, proxy):
    anyshard.save(url, {"w": OLD})
    proxy.spoil(puts("c.0"), Fault(500), FOR_EVER)
    with refused("storage", "cannot write", "c.0"):
        anyshard.save(url, {"w": NEW}, overwrite=True)
    assert_only(url, OLD)


@pytest.mark.parametrize(
    ("matches", "times", "succeeds"),
    [
        (lambda each: "partNumber=2" in each.path, 1, True),
        (lambda each: each.method == "POST" and "uploadId=" in each.path, 1, True),
        (lambda each: "partNumber=2" in each.path, FOR_EVER, False),
    ],
    ids=["a part", "the completion", "a part for ever"],
)
def test_lost_replies_in_a_multipart_upload(url, proxy, matches, times, succeeds):
    large = random_bits((21 * 2**20,), "uint8")
    proxy.spoil(matches, Fault(500, lands=True), times)
    if succeeds:
        anyshard.save(url, {"w": large}, object_bytes="32MiB")
        assert_only(url, large)
    else:
        with refused("storage", "c.0"):
            anyshard.save(url, {"w": large}, object_bytes="32MiB")
        assert open_store(url).children() is None
    assert proxy.spoiled


@pytest.mark.parametrize("size", [1, 2**20], ids=["small", "large"])
def test_the_default_retries_outlast_a_long_run_of_refusals(url, proxy, monkeypatch, size):
    """With the pauses made short, only the count of retries could end them."""
    monkeypatch.setattr(cloud, "RETRIES", DEFAULT_RETRIES | {"backoff": cloud.RETRIES["backoff"]})
    proxy.spoil(puts("c.0"), Fault(503), 35)
    anyshard.save(url, {"w": arange(size)})
    assert len(proxy.spoiled) == 35
    assert_only(url, arange(size))


def test_a_reset_during_a_bulk_delete(url, proxy):
    anyshard.save(url, {"w": OLD})
    proxy.spoil(lambda each: each.method == "POST" and "delete" in each.path, Fault("drop"), 2)
    anyshard.save(url, {"w": NEW}, overwrite=True)
    assert len(proxy.spoiled) == 2
    assert_only(url, NEW)


def test_an_upload_may_take_longer_than_a_reply_may(url, proxy, monkeypatch):
    monkeypatch.setattr(connection, "_TIME_OUTS", {"timeout": "10m", "read_timeout": "500ms"})
    monkeypatch.setenv("AWS_USER_AGENT", "a client that no other test has")
    proxy.choose = lambda each: time.sleep(
        1.2 * (int(each.headers.get("content-length", 0)) > 2**20)
    )
    anyshard.save(url, {"w": arange(2**19)})
    assert sum(puts("c.0")(each) and "int32" in each.path for each in proxy.requests) == 1
    assert_only(url, arange(2**19))


def test_ranks_do_not_all_send_the_one_declaration(url, proxy):
    save_rows(url, {"w": NEW}, 4)
    assert sum(each.method == "PUT" and "declaration" in each.path for each in proxy.requests) == 1


def test_ctrl_c_ends_the_retries_of_every_thread(url, proxy, monkeypatch):
    monkeypatch.setitem(cloud.RETRIES, "max_retries", FOR_EVER)
    anyshard.save(url, {"w": arange(2**20)}, object_bytes="1MiB")
    checkpoint = anyshard.open(url)
    checkpoint.read("w")

    def refuse(request):
        if len(proxy.spoiled) == 20:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return Fault(503)

    proxy.choose = refuse
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            checkpoint.read("w")
    finally:
        signal.signal(signal.SIGINT, handler)
    assert len(proxy.spoiled) < 200  # They would go on for a minute, 100 a second each.
