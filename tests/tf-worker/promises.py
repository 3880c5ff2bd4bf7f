"""Scenarios for what rondel promises beyond a stock task."""

from __future__ import annotations

import signal
import socket
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

import grpc
import tensorflow.compat.v1 as tf
from scenarios import PS, W0, W1, endless, noise, on, raises

if TYPE_CHECKING:
    from check import Cluster
    from scenarios import Scenario

PROMISES: dict[str, Scenario] = {}


def promise(body: Scenario) -> Scenario:
    PROMISES[body.__name__] = body
    return body


@promise
def services(c: Cluster) -> None:
    """A task reports its health to gRPC's own client, and tells a client that targets it what to do."""
    with grpc.insecure_channel(c.jobs["ps"][0]) as channel:
        serving = b"\x08\x01"
        assert channel.unary_unary("/grpc.health.v1.Health/Check")(b"", timeout=10) == serving
        assert next(channel.unary_stream("/grpc.health.v1.Health/Watch")(b"", timeout=10)) == serving
    with raises(tf.errors.UnimplementedError, "tf.distribute.Server"):
        tf.Session(f"grpc://{c.jobs['ps'][0]}").run(tf.constant(1))


@promise
def files(c: Cluster) -> None:
    """A graph writes only inside a folder of --files: neither beside it, nor through a link, nor without one."""
    prefix = tf.placeholder(tf.string, [])
    save = on(PS, tf.raw_ops.SaveV2, prefix=prefix, tensor_names=["x"], shape_and_slices=[""], tensors=[noise(4)])
    with tempfile.TemporaryDirectory() as folder:
        inside, outside = Path(folder, "inside"), Path(folder, "outside")
        inside.mkdir()
        outside.mkdir()
        (inside / "link").symlink_to(outside)
        c.kill(PS)
        c.start(PS, options=[])
        with tf.Session(c.target) as s, raises(tf.errors.PermissionDeniedError, "--files"):
            s.run(save, {prefix: "model"})
        c.kill(PS)
        c.start(PS, options=["--files", str(inside)])
        with tf.Session(c.target) as s:
            s.run(save, {prefix: f"{inside}/model"})
            for path in (f"{outside}/model", f"{inside}/../outside/model", f"{inside}/link/model"):
                with raises(tf.errors.PermissionDeniedError, "outside the folders"):
                    s.run(save, {prefix: path})
        assert (inside / "model.index").exists() and not list(outside.iterdir())


@promise
def too_large(c: Cluster) -> None:
    """A tensor beyond protobuf's 2 GiB fails its step, and the next step runs."""
    count = tf.placeholder(tf.int32, [1])
    last = on(W1, lambda ones: ones[-1], on(W0, tf.fill, count, tf.constant(1, tf.float64)))
    with tf.Session(c.target) as s:
        with raises(tf.errors.ResourceExhaustedError, "2 GiB"):
            s.run(last, {count: [2**28 + 1]})
        assert s.run(last, {count: [3]}) == 1


@promise
def sigterm(c: Cluster) -> None:
    """SIGTERM ends a busy task with status 0. Its step fails in a way that masters retry, and its port is free."""
    counter, busy = endless("stopped")
    with tf.Session(c.target) as s, ThreadPoolExecutor(1) as pool:
        s.run(counter.initializer)
        running = pool.submit(s.run, busy)
        while s.run(counter) == 0 and not running.done():
            time.sleep(0.05)
        c.processes[W0].send_signal(signal.SIGTERM)
        assert c.processes[W0].wait(timeout=5) == 0
        del c.processes[W0]
        with raises(tf.errors.UnavailableError):
            running.result()
        host, port = c.jobs["worker"][0].split(":")
        socket.create_server((host, int(port))).close()
        c.start(W0)
