"""ONNX files with a KV cache, for the tests of serving."""

from testkit import tiny_hf
from tests.shared_files import export_with_cache

# Its "logits" are the sum of all tokens so far, and the length of a cache that grows by one entry
# for each four tokens. The sum is kept in a part of the cache that has a fixed shape.
COUNTING = """(
    int64[batch, seq] input_ids, int64[batch, total] attention_mask,
    float[batch, 1] "past_key_values.0.sum",
    float[batch, past_groups_of_4] "past_key_values.0.groups"
) => (
    float[batch, 1, 2] logits, float[batch, 1] "present.0.sum", float[batch, n] "present.0.groups"
) <int64[1] one = {1}, int64[1] three = {3}, int64[1] four = {4}> {
    tokens = Cast <to = 1> (input_ids)
    added = ReduceSum (tokens, one)
    "present.0.sum" = Add ("past_key_values.0.sum", added)
    rows = Shape <end = 1> (input_ids)
    length = Shape <start = 1> (input_ids)
    all = Shape <start = 1> (attention_mask)
    earlier = Sub (all, length)
    a = Add (all, three)
    b = Add (earlier, three)
    after = Div (a, four)
    before = Div (b, four)
    opened = Sub (after, before)
    shape = Concat <axis = 0> (rows, opened)
    new = ConstantOfShape <value = float[1] {1}> (shape)
    "present.0.groups" = Concat <axis = 1> ("past_key_values.0.groups", new)
    column = ReduceSum ("present.0.groups", one)
    both = Concat <axis = 1> ("present.0.sum", column)
    logits = Unsqueeze (both, one)
}"""


def with_cache():
    """Return the file of an HY V4, whose layers share an indexer and some sizes."""
    return export_with_cache("hy", lambda: tiny_hf.hy_v4(3, hc_sinkhorn_iters=3))
