"""Loads the kernel, and answers the checker's requests until it closes the channel."""

import contextlib
import gc
import os
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import NamedTuple

import numpy as np

from lastbit.checker._kernel import Handling, Host
from lastbit.checker._op import Op


class Load(NamedTuple):
    """The first request. Its answer is the kernel's description."""

    loader: Callable[[], Host]


class Prepare(NamedTuple):
    """The second. Its answer is `Prepared`. Each later one is a trial, and gets a reply."""

    op: Op
    handling: Handling


class Prepared(NamedTuple):
    device: str | None
    uses_torch: bool


def main(descriptor: int) -> None:
    # The checker learns of a crash when the channel closes, so no other process may hold it.
    os.set_inheritable(descriptor, False)
    channel = Connection(descriptor)
    os.register_at_fork(after_in_child=channel.close)
    with contextlib.suppress(EOFError, ConnectionError), np.errstate(all="ignore"):
        try:
            host = channel.recv().loader()
            channel.send(host.description)
            device = host.prepare(*channel.recv())
            channel.send(Prepared(device, sys.modules.get("torch") is not None))
        except (ImportError, TypeError, ValueError) as error:  # bad usage
            channel.send(error)
            return
        while True:
            channel.send(host.call(channel.recv()))
    gc.freeze()  # or the exit would spend most of a second collecting torch's objects
