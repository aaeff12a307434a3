"""Decides the contract of sizes, which `mhc_export.sizes` defines. Start at `decide.py`.

- `relations.py` restates torch's guards as relations between named axes.
- `simplify.py` turns relations into ranges, and drops those that `proofs.py` shows to always hold.
- `recorded_shapes.py` tests the graph's shapes at a size that torch left out, such as 1.
- `edges.py` finds the lengths at which the graph changes its behaviour.
- `search.py` finds valid sizes near wanted ones.
- `costs.py` estimates the work of a run, by which the check chooses its sizes.
"""
