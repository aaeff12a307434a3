"""Runs ops on the emulated kernels, in a process of their own under AddressSanitizer."""

import atexit
import os
import subprocess
from contextlib import suppress
from dataclasses import astuple, dataclass
from functools import cache

import torch

from mhc_export import ops
from mhc_export.runtimes.native import AUTO_SCHEDULE
from mhc_export.spec import Slot
from testkit.cuda.emulator import build
from testkit.cuda.project import SCHEDULES


@dataclass(frozen=True)
class Device:
    """`emulator::Settings`, of machine.h."""

    architecture: int = 90
    processors: int = 32
    shared_bytes: int = 227 * 1024
    largest_cluster: int = 16
    order: int = 0
    edge_clusters: int = 0
    fault: int = 0


SMALL_HOPPER = Device()


class RefusedError(Exception):
    """The launcher's message."""


class CrashError(Exception):
    """What a sanitizer or the emulator reported."""


class Emulator:
    """Its process is started on first use, and again after a crash."""

    def __init__(self, size, mutate=None, **contents):
        self._program = build.program((size,), mutate, **contents)
        self._process = None
        atexit.register(self.close)

    def schedules(self, spec, device=SMALL_HOPPER):
        """The names of those that support the op."""
        return [name for name in self._ask("schedules", spec, device).split() if name != "-"]

    def _number(self, spec, schedule, device):
        if schedule in (None, *SCHEDULES):
            return AUTO_SCHEDULE if schedule is None else SCHEDULES.index(schedule)
        return self._ask("schedules", spec, device).split().index(schedule)

    def run(self, spec, inputs, schedule=None, device=SMALL_HOPPER, misaligned=(), skipped=0):
        """The outputs, which start as NaN. Sets `launches`, and the last one's `grid`.

        The `misaligned` slots start one element late. Tensors get `skipped` tokens of zeros in
        front, which are not sent back. Inputs appear only when the previous kernel has ended, but
        for the weights of a schedule that reads them early.
        """
        tensors = inputs | ops.allocate_outputs(spec.op, inputs)
        tokens = len(inputs[Slot.RESIDUAL])
        early = schedule is not None and "-early" in schedule
        fields = [self._number(spec, schedule, device), skipped + tokens, skipped, len(tensors)]
        for slot, tensor in tensors.items():
            shift = tensor.itemsize * (slot in misaligned)
            before = skipped * tensor[0].nbytes if skipped and not slot.is_parameter else 0
            role = (slot in inputs) + (early and slot.is_parameter)
            fields += [shift, before, tensor.nbytes, role]
        payload = b"".join(map(_bytes, inputs.values()))
        *counts, message = self._ask("launch", spec, device, fields, payload).split(" ", 3)
        self.launches, *self.grid = map(int, counts)
        if message:
            raise RefusedError(message)
        for slot, tensor in tensors.items():
            content = self._process.stdout.read(tensor.nbytes)
            if slot in inputs:
                assert content == _bytes(tensor), f"the input {slot.value} was changed"
            else:
                _view(tensor)[:] = memoryview(content)
        return {slot: tensors[slot] for slot in spec.op.outputs}

    def _ask(self, command, spec, device, fields=(), payload=b""):
        attributes = spec.attributes.values()
        words = [command, spec.op.name, spec.size.namespace, *astuple(device)]
        words += [len(attributes), *attributes, *fields]
        self._process = self._process or self._start()
        with suppress(BrokenPipeError):
            self._process.stdin.write(" ".join(map(str, words)).encode() + b"\n" + payload)
            self._process.stdin.flush()
        if line := self._process.stdout.readline():
            return line.decode().removesuffix("\n")
        raise CrashError(self.close())

    def _start(self):
        # A report is a few kilobytes, and ends the process, so its pipe never fills.
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        options = "detect_leaks=0:detect_stack_use_after_return=0:quarantine_size_mb=16"
        return subprocess.Popen(
            [self._program], env=os.environ | {"ASAN_OPTIONS": options}, **pipes
        )

    def close(self):
        """End the process, and return what it reported."""
        process, self._process = self._process, None
        return process.communicate()[1].decode() if process else ""


emulator_for = cache(Emulator)


def _view(tensor):
    return tensor.reshape(-1).view(torch.uint8).numpy()


def _bytes(tensor):
    return _view(tensor).tobytes()
