from hypothesis import given
from hypothesis import strategies as st

from sglang_lilicorr.hf_target.geometry import head_counts


@given(st.integers(0, 128), st.sampled_from([8, 16]), st.integers(1, 128))
def test_the_heads_split_over_the_gpus_that_the_targets_do(least, max_kv_heads, target_heads):
    heads, kv_heads = head_counts(least, max_kv_heads, target_heads)
    assert max(least, 1) <= heads <= least + 8
    assert kv_heads <= max_kv_heads
    assert heads % kv_heads == 0
    assert all(kv_heads % gpus == 0 for gpus in (2, 4, 8) if target_heads % gpus == 0)


def test_the_papers_shape_is_kept():
    assert head_counts(32, 8, 32) == (32, 8)
