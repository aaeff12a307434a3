"""Runs the tasks on its command line, and prints a line of JSON for each row."""

import json
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path

from tools.gpu import checks, timing
from tools.gpu.devices import DEVICES
from tools.gpu.rows import Row, SkipError
from tools.gpu.sanitizer import sanitizer
from tools.gpu.tasks import DONE

_TASKS: list[Callable[..., Iterator[Row]]] = [
    checks.accuracy,
    checks.graph_replay,
    checks.large_offsets,
    checks.torch_ops,
    checks.tensorrt_plugins,
    checks.exercise,
    sanitizer,
    timing.precompile,
    timing.time_schedule,
    timing.time_copy,
    timing.time_eager,
    timing.time_compiled,
    timing.time_peer,
]


def main(device_name: str, folder: str, tasks: str) -> int:
    device = DEVICES[device_name](Path(folder))
    functions = {function.__name__: function for function in _TASKS}
    # Whatever libraries print goes to standard error.
    lines = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)

    def send(row: Row) -> None:
        print(json.dumps(asdict(row)), file=lines)

    for name, *arguments in json.loads(tasks):
        try:
            for row in functions[name](device, *arguments):
                send(row)
            device.synchronize()
        except SkipError as error:
            send(Row("", "skipped", str(error)))
        except Exception as error:
            summary = f"{type(error).__name__}: {error}".splitlines()[0]
            send(Row("", "failed", summary, {"traceback": traceback.format_exc()}))
            return 1
        print(DONE, file=lines)
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
