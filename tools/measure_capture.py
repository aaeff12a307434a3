"""Times capture alone on models of growing depth with DeepSeek V4 Pro's M, H and round count.

Run it from the checkout: python -m tools.measure_capture
"""

import time
from functools import partial

import torch

from mhc_export.capture.rewrite import capture
from testkit.capturing import traced
from testkit.spellings import Block, Spelling, build

M, H = 4, 7168
Light = partial(Block, linear=torch.nn.Identity)  # capture does not read the sublayers

for layers in (8, 30, 61):
    spelling = Spelling(rounds=20, eps=1e-6)
    program = traced(build(M, H, [spelling] * 2 * layers, spelling, Light), torch.randn(2, 3, M, H))
    start, used = time.perf_counter(), time.process_time()
    sites = len(capture(program).sites)
    wall, cpu = time.perf_counter() - start, time.process_time() - used
    print(f"{layers} layers, {sites} sites: {wall:.1f} s ({cpu:.1f} s of CPU)", flush=True)
