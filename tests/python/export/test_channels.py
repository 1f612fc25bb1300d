"""What a model receives from a queue, a pipe, a socket or an open file stays out of graphs."""

import asyncio
import contextlib
import io
import json
import multiprocessing
import os
import pickle
import queue
import socket
import subprocess
import sys

import pytest
import torch

import fxx
from fxx.export import ExportError
from helpers import Call, assert_same, export

ITEMS = 4


def from_queue(make, take):
    def channel(stack, path):
        items = make()
        for _ in range(ITEMS):
            (items.put_nowait if make is asyncio.Queue else items.put)(2)
        return lambda: take(items)

    return channel


def from_deep_queue(stack, path):
    deep = [[[[[[queue.Queue()]]]]]]
    for _ in range(ITEMS):
        deep[0][0][0][0][0][0].put(2)
    return lambda: deep[0][0][0][0][0][0].get()


def from_manager(stack, path):
    manager = stack.enter_context(multiprocessing.get_context("spawn").Manager())
    return from_queue(manager.Queue, lambda items: items.get())(stack, path)


def from_pipe(stack, path):
    ours, theirs = map(stack.enter_context, multiprocessing.Pipe())
    for _ in range(ITEMS):
        theirs.send(2)
    return lambda: ours.recv()


def from_socket(take):
    def channel(stack, path):
        ours, theirs = map(stack.enter_context, socket.socketpair())
        theirs.sendall(b"2" * ITEMS)
        return lambda: take(ours)

    return channel


def into_buffer(ours):
    buffer = bytearray(1)
    ours.recv_into(buffer)
    return buffer[0]


def from_descriptor(stack, path):
    ours, theirs = os.pipe()
    stack.callback(os.close, ours)
    os.write(theirs, b"2" * ITEMS)
    os.close(theirs)
    return lambda: int(os.read(ours, 1))


def from_file(take, item=b"2\n"):
    def channel(stack, path):
        path.write_bytes(item * ITEMS)
        file = stack.enter_context(path.open("rb"))
        return lambda: take(file)

    return channel


def first_line(file):
    for line in file:
        return int(line)
    return None


def from_stdin(take):
    def channel(stack, path):
        stack.callback(setattr, sys, "stdin", sys.stdin)
        sys.stdin = io.StringIO("2\n" * ITEMS)
        return take

    return channel


def from_system(path):
    def take():
        with open(path, "rb") as file:
            return 1 + file.read(1)[0]

    return lambda stack, _: take


def from_program(take):
    """It says the same for as long as a test takes."""
    return lambda stack, path: lambda: int(take(["date", "+%Y"]))


CHANNELS = {
    "queue": from_queue(queue.Queue, lambda items: items.get(timeout=5)),
    "stack": from_queue(queue.LifoQueue, lambda items: items.get_nowait()),
    "simple queue": from_queue(queue.SimpleQueue, lambda items: items.get()),
    "deep queue": from_deep_queue,
    "asyncio": from_queue(asyncio.Queue, lambda items: items.get_nowait()),
    "process queue": from_queue(multiprocessing.Queue, lambda items: items.get()),
    "simple process queue": from_queue(multiprocessing.SimpleQueue, lambda items: items.get()),
    "manager": from_manager,
    "pipe": from_pipe,
    "socket": from_socket(lambda ours: int(ours.recv(1))),
    "buffer": from_socket(into_buffer),
    "descriptor": from_descriptor,
    "readline": from_file(lambda file: int(file.readline())),
    "read": from_file(lambda file: file.read(2)[0]),
    "next": from_file(lambda file: int(next(file))),
    "loop": from_file(first_line),
    "pickle": from_file(lambda file: pickle.load(file), pickle.dumps(2)),
    "input": from_stdin(lambda: int(input())),
    "stdin": from_stdin(lambda: int(sys.stdin.readline())),
    "device": from_system("/dev/urandom"),
    "system file": from_system("/proc/uptime"),
    "check_output": from_program(lambda command: subprocess.check_output(command)),
    "getoutput": from_program(lambda command: subprocess.getoutput(" ".join(command))),
    "run": from_program(lambda command: subprocess.run(command, capture_output=True).stdout),
    "popen": from_program(lambda command: os.popen(" ".join(command)).read()),
    "communicate": from_program(
        lambda command: subprocess.Popen(command, stdout=subprocess.PIPE).communicate()[0]
    ),
}


@pytest.fixture(params=CHANNELS)
def receive(request, tmp_path):
    with contextlib.ExitStack() as stack:
        yield CHANNELS[request.param](stack, tmp_path / "items")


def test_export_refuses_an_item_and_takes_no_more_than_a_call(receive):
    with pytest.raises(ExportError, match=r"received data.*\n.*test_channels.py:\d+"):
        export(Call(lambda x: x * receive()), torch.ones(3))
    assert all(receive() for _ in range(ITEMS - 1))


def test_tracing_refuses_an_item(receive):
    with pytest.raises(fxx.proxy.TraceError, match=r"graph depends on .*\n.*test_channels.py:\d+"):
        fxx.symbolic_trace(lambda x: x * receive())


@pytest.mark.parametrize("make", [queue.Queue, queue.SimpleQueue, multiprocessing.SimpleQueue])
def test_a_message_is_sent_once(make):
    messages = make()
    export(Call(lambda x: messages.put("called") or x * 2), torch.ones(3))
    assert messages.get() == "called"
    assert messages.empty()


def test_a_model_that_only_waits_for_an_item():
    tickets = queue.Queue()
    tickets.put(None)

    def forward(x):
        tickets.get(timeout=5)
        return x * 2

    assert_same(
        export(Call(forward), torch.ones(3)).module()(torch.arange(3.0)), torch.arange(3.0) * 2
    )


def test_program_that_is_only_started_or_asked_once(tmp_path):
    log, known = tmp_path / "log", {}

    def forward(x):
        subprocess.run(["sh", "-c", 'echo called >> "$0"', log])
        if not known:
            known["factor"] = int(subprocess.check_output(["echo", "3"]))
        return x * known["factor"]

    x = torch.randn(3)
    assert_same(export(Call(forward), torch.ones(3)).module()(x), x * 3)
    assert log.read_text() == "called\n"


def test_files_and_queues_that_the_call_makes(tmp_path):
    path = tmp_path / "scale.json"
    path.write_text("3")

    def forward(x):
        work = queue.PriorityQueue()
        with open(path) as file:
            work.put(json.load(file))
        work.put(int(io.StringIO("2").read()))
        return x * work.get(timeout=5) + work.get(timeout=5)

    x = torch.randn(3)
    assert_same(export(Call(forward), torch.ones(3)).module()(x), forward(x))
    assert_same(fxx.symbolic_trace(forward)(x), forward(x))
