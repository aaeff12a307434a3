"""Decides the contract of sizes, which `mhc_export.sizes` defines. Start at `decide.py`.

relations.py        restates torch's guards as relations between named axes
proofs.py           drops the relations that no size can break
recorded_shapes.py  tests the graph's shapes at a size that torch left out, such as 1
edges.py            finds the lengths at which the graph changes its behaviour
search.py           finds valid sizes near wanted ones
costs.py            estimates a run's work, by which the check chooses its sizes
"""
