"""The benchmarks' cost model, on a module that is small enough to count by hand."""

import pytest

from benchmarks import cost_model

TEXT = """HloModule step

%read_row (a: f32[8,1000], i: u32[]) -> bf16[1,1000] {
  %a = f32[8,1000]{1,0} parameter(0)
  %i = u32[] parameter(1)
  %narrow = bf16[8,1000]{1,0} convert(%a)
  ROOT %row = bf16[1,1000]{1,0} dynamic-slice(%narrow, %i, %i), dynamic_slice_sizes={1,1000}
}

%square (b: bf16[4096,4096]) -> bf16[4096,4096] {
  %b = bf16[4096,4096]{1,0} parameter(0)
  ROOT %c = bf16[4096,4096]{1,0} dot(%b, %b), lhs_contracting_dims={1}, rhs_contracting_dims={0}
}

%body (x: bf16[4096,4096]) -> bf16[4096,4096] {
  %x = bf16[4096,4096]{1,0} parameter(0)
  ROOT %y = bf16[4096,4096]{1,0} fusion(%x), kind=kCustom, calls=%square
}

%refresh (z: bf16[4096,4096]) -> bf16[4096,4096] {
  %z = bf16[4096,4096]{1,0} parameter(0)
  ROOT %w = bf16[4096,4096]{1,0} while(%z), body=%body, config={"known_trip_count":{"n":"5"}}
}

%keep (k: bf16[4096,4096]) -> bf16[4096,4096] {
  ROOT %k = bf16[4096,4096]{1,0} parameter(0)
}

ENTRY %main (p: f32[8,1000], j: u32[], q: bf16[4096,4096]) -> bf16[4096,4096] {
  %p = f32[8,1000]{1,0} parameter(0)
  %j = u32[] parameter(1)
  %q = bf16[4096,4096]{1,0} parameter(2)
  %r = bf16[1,1000]{1,0} fusion(%p, %j), kind=kLoop, calls=%read_row
  %s = (bf16[1,500]{1,0}, /*index=1*/bf16[1,500]{1,0}) all-to-all(%r, %r)
  ROOT %t = bf16[4096,4096]{1,0} conditional(%j, %q, %q), branch_computations={%keep, %refresh}
}
"""


def test_a_slice_reads_its_part_and_a_collective_delivers_its_result():
    cost = cost_model.estimate_cost(TEXT)
    assert (cost.kernel_count, cost.received_byte_count) == (1, 2000)
    assert cost.byte_count == pytest.approx(4000 + 2000, abs=4)


def test_a_branch_counts_by_its_share_and_a_loop_by_its_trips():
    plain, mean = (cost_model.estimate_cost(TEXT, share) for share in (0, 0.1))
    product_seconds = cost_model.LAUNCH_SECONDS + 2 * 4096**3 / cost_model.FLOPS["bf16"]
    assert mean.seconds - plain.seconds == pytest.approx(0.5 * product_seconds)
    assert mean.byte_count - plain.byte_count == pytest.approx(0.5 * 4 * 4096**2)
