"""Each parameter of the Tensor Data Mover takes effect, or is refused with the value at fault."""

import pytest
from kernels.cooperative.products import built
from kernels.cooperative.tdm.moves import assembly, inspected, issued, moved
from support.devices import device_named

from gemmsmith.errors import Unsupported
from gemmsmith.problem.dtypes import BF16, E4M3, F32
from gemmsmith.runtime.emulated import KernelFault

LARGE = {"tile_m": 64, "tile_n": 64, "workers_m": 2, "workers_n": 2}


def test_every_wave_moves_a_slab_of_both_operands_and_no_thread_loads():
    product = moved()
    assert not product.in_loop["load"]
    assert not product.ops("store_shared")
    first = issued(product, wave=1)[:2]
    assert [(each.tile0, each.tile1, each.data_size) for each in first] == [(64, 8, 1)] * 2
    assert first[0].shared_address == product.g.tiles["a"].offset({"m": 8, "k": 0})


def test_extents_cover_the_edges_and_the_end_of_k_with_no_second_loop():
    product = moved(sizes=(37, 24, 200))
    assert len(product.ops("loop")) == 1
    of_a = {wave: issued(product, group=1, wave=wave)[::2] for wave in (0, 1)}
    assert [(each.extent0, each.extent1) for each in of_a[0]] == [(64, 5), (64, 5), (64, 5), (8, 5)]
    assert [each.address - of_a[0][0].address for each in of_a[0]] == [0, 128, 256, 384]
    assert {each.extent1 for each in of_a[1]} == {0}


def test_whole_tiles_leave_the_extents_and_extra_descriptors_out_of_the_loop():
    whole = tuple((axis, "multiple", 64) for axis in "mnk")
    product = moved(sizes=(64, 64, 192), requires=whole, engine_iterate="a", pad_a=8, pad_interval_a=256)
    assert (product.in_loop["move_tile"], product.in_loop["min"]) == (2, 0)
    assert product.mistakes() == []


@pytest.mark.parametrize(("side", "route"), [("a", {}), ("b", {"direct_to_registers_a": True})])
def test_one_operand_is_moved_while_threads_load_the_other(side, route):
    product = moved(engine_operands=side, tile_n=64, **route)
    assert product.in_loop["load"]
    assert {each.tile1 for each in issued(product)} == {8 if side == "a" else 16}


@pytest.mark.parametrize("layout", ["rcr", "rrr"])
def test_separate_waves_each_issue_one_descriptor_for_one_operand(layout):
    product = moved(problem={"layout": layout}, engine_separate_waves=True)
    assert product.in_loop["move_tile"] == 1
    g = product.g
    sides = {(each.wave, each.shared_address % g.stage_bytes >= g.tiles["a"].size) for each in issued(product)}
    assert sides == {(0, False), (1, True), (2, False), (3, True)}


def test_a_split_slab_is_moved_in_two_halves():
    first, second = issued(moved(engine_split=True), wave=0)[:2]
    assert (first.tile1, second.tile1, second.address - first.address) == (4, 4, 4 * 400)


def test_spare_waves_move_nothing():
    product = moved(tile_m=48, workers_m=3, workers_n=1)
    g = product.g
    assert {each.wave for each in issued(product) if each.shared_address % g.stage_bytes >= g.tiles["a"].size} == {0, 1}


@pytest.mark.parametrize(("ahead", "stages"), [(0, 1), (1, 1), (1, 2), (2, 2), (3, 5)])
def test_the_ring_has_its_stages_and_is_filled_that_far_ahead(ahead, stages):
    product = moved(sizes=(20, 20, 400), prefetch_global=ahead, stages=stages)
    assert len(product.ops("move_tile")) == 2 * (ahead + 1)
    places = [each.shared_address // product.g.stage_bytes for each in issued(product, wave=0)[::2]]
    assert places == [chunk % stages for chunk in range(7)]


def test_a_pad_fills_the_pad_fields():
    first = issued(moved(pad_a=24, pad_interval_a=256, pad_b=0), wave=0)[:2]
    assert [(each.pad_enable, each.pad_interval, each.pad_amount) for each in first] == [(1, 5, 11), (0, 0, 0)]


def test_a_line_that_is_no_power_of_two_is_padded_by_outrunning_its_extent():
    first = issued(moved(tile_k=96, pad_a=8, pad_interval_a=0), wave=0)[0]
    assert (first.pad_enable, first.tile0, first.extent0) == (0, 104, 96)


@pytest.mark.parametrize(("dtype", "tile_k"), [(BF16, 64), (BF16, 96), (E4M3, 128)])
def test_the_default_padding_leaves_no_bank_conflict(dtype, tile_k):
    assert inspected(moved(dtype, tile_k=tile_k, **LARGE)).conflicts == 0


def test_without_padding_there_are_conflicts():
    assert inspected(moved(pad_a=0, pad_b=0, **LARGE)).conflicts > 0


def test_iterate_mode_pads_at_an_interval_that_the_pad_fields_cannot_hold():
    product = moved(sizes=(70, 24, 200), tile_m=256, engine_iterate="a", pad_a=8, pad_interval_a=2048)
    first = issued(product, wave=0)[0]
    assert (first.iterate, first.pad_enable, first.tile1, first.iterate_count) == (1, 0, 16, 3)
    assert (first.shared_increment, first.global_increment) == (1024 + 8, 16 * 200)
    cut, blank = issued(product, wave=1)[:2]  # Six rows are inside, and no iteration may cross the edge.
    assert (cut.iterate, cut.extent1, blank.iterate_count, blank.extent1) == (0, 6, 2, 0)


@pytest.mark.parametrize("waves", [{}, {"engine_separate_waves": True, "engine_split": True}])
def test_iterate_mode_leaves_zeros_past_the_end_of_k(waves):
    pads = {"pad_a": 8, "pad_interval_a": 0, "pad_b": 8, "pad_interval_b": 256}
    product = moved(sizes=(40, 24, 203), problem={"layout": "crr"}, engine_iterate="ab", **pads, **waves)
    assert {each.tile1 for each in issued(product) if each.iterate} == {1, 4}
    assert product.mistakes(m=1, k=1) == []


@pytest.mark.parametrize(("rows", "columns", "masks"), [(2, 1, [0, 0b11]), (3, 2, [0b010010, 0b000111])])
def test_a_cluster_names_the_work_groups_that_want_the_same_tile(rows, columns, masks):
    product = moved(cluster_m=rows, cluster_n=columns)
    assert product.in_loop["cluster_barrier"] == 1
    assert [each.mask for each in issued(product, group=1, wave=0)[:2]] == masks


def test_a_third_dimension_transposes_an_operand():
    first = issued(moved(problem={"layout": "ccr"}, k_major_a=True), wave=0)[0]
    assert (first.tile0, first.tile1, first.tile2, first.stride0) == (1, 64, 8, 40)


def test_a_cache_policy_reaches_the_instruction():
    product = moved(cache_b="streaming")
    loads = [line for line in assembly(product).splitlines() if "tensor_load" in line]
    assert ["TH_LOAD_NT" in line for line in loads[:2]] == [False, True]
    assert product.mistakes() == []


def test_without_its_waits_the_emulator_reports_a_stage_read_too_soon():
    with pytest.raises(KernelFault, match="still in flight"):
        moved(disable=("waits",)).mistakes()


def test_disabled_global_reads_move_nothing():
    assert not moved(disable=("global_reads",)).ops("move_tile")


@pytest.mark.parametrize(
    ("fixed", "reason"),
    [
        ({"pad_a": 1}, "pad_a=1 is 2 bytes.*the nearest is 2"),
        ({"dtype": F32, "pad_b": 130}, "pad_b=130 is 520 bytes.*the nearest is 128"),
        ({"pad_a": 8, "pad_interval_a": 2048}, "pad_interval_a=2048 .*engine_iterate=a"),
        ({"pad_interval_b": 96}, "pad_interval_b=96 "),
        ({"pad_a": -8}, "pad_a=-8 "),
        ({"problem": {"layout": "crr"}, "transposing_reads_a": True, "pad_a": 4}, "breaks up.*drop pad_a"),
        ({"problem": {"layout": "crr"}, "transposing_reads_a": True, "pad_interval_a": 8}, "pad_interval_a"),
        ({"pad_a": 8, "pad_interval_a": -128}, "pad_interval_a=-128 "),
        ({"pad_a": 8, "pad_interval_a": 64, "engine_iterate": "a"}, "pad_interval_a=64 must be whole lines"),
        ({"pad_a": 8, "pad_interval_a": 4096, "engine_iterate": "a", "engine_split": True}, "engine_split cannot"),
        ({"engine_iterate": "a", "engine_operands": "b"}, "engine_iterate=a names more"),
        ({"engine_separate_waves": True, "workers_m": 1, "workers_n": 1}, "an even number of waves"),
        ({"cluster_m": 8, "cluster_n": 4}, "cluster_m=8 by cluster_n=4 is more than"),
        ({"cluster_m": 2, "engine_operands": "b"}, "must move a too"),
        ({"load_width_a": 4}, "load_width_a=4 is for loads by threads"),
        ({"buffer_load": False}, "buffer_load=False is for loads by threads"),
        ({"stagger": 4}, "stagger=4 "),
        ({"ping_pong": True}, "ping_pong=True has no meaning"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_its_value(fixed, reason):
    with pytest.raises(Unsupported, match=reason):
        moved(**fixed)


@pytest.mark.parametrize(("target", "loop"), [("gfx1250", "cooperative"), ("sm_90a", "copy_engine")])
def test_the_movers_parameters_are_refused_elsewhere(target, loop):
    with pytest.raises(Unsupported, match="engine_split=True has no meaning"):
        built(device_named(target), loop=loop, engine_split=True, tile_m=64, tile_n=64)
