"""The native and the torch planner, and the GPU's work lists."""

import pytest
import torch

from dropmessage_kernels.graph import planner
from dropmessage_kernels.graph.work import list_work

from .. import hosted
from ..conftest import needs

SIZES = [(1, 0), (1, 5), (900, 40), (50, 3000), (700, 100_001)]


@pytest.fixture(params=["native", "torch", "sanitised-baseline", "aarch64"])
def any_planner(request, monkeypatch, set_threads):
    set_threads(3)
    if request.param in hosted.NAMES:
        needs(hosted.missing_tool(request.param))
        monkeypatch.setattr(planner, "cpu_library_for", lambda _: hosted.runner(request.param))
    if request.param == "torch":
        monkeypatch.setattr(planner, "cpu_library_for", lambda _: None)


@pytest.mark.usefixtures("any_planner")
@pytest.mark.parametrize(("rows", "edges"), SIZES)
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_a_survey_copies_and_describes(rows, edges, dtype):
    given, own = torch.randint(rows, (2, edges), dtype=dtype), torch.empty(2, edges).int()
    given[1] = given[1].sort().values
    ends, signed = planner.survey(given, own, rows, -torch.ones(edges))
    assert own.equal(given.int())
    assert signed or edges == 0
    for end, values in zip(ends, given.tolist(), strict=True):
        assert end[:3] == (
            min(values, default=0),
            max(values, default=-1),
            values == sorted(values),
        )
        assert end.longest >= torch.tensor(values, dtype=int).bincount(minlength=1).max()
    for end in (0, 1):
        changed = given.clone()
        assert planner.same_indices(changed, own)
        changed[end, -1:] += 2**32 if dtype == torch.int64 else 1
        assert planner.same_indices(changed, own) == (edges == 0)


@pytest.mark.usefixtures("any_planner")
def test_a_fall_between_two_threads_parts_is_seen():
    values = torch.arange(2**15).repeat(1, 2)
    assert not planner.survey(values, values.int(), None)[0][0].ordered


@pytest.mark.usefixtures("any_planner")
@pytest.mark.parametrize(("rows", "edges"), SIZES)
@pytest.mark.parametrize("looped", [False, True])
def test_sorting_is_stable_and_weights_follow(rows, edges, looped):
    node, row = torch.randint(rows, (2, edges), dtype=torch.int32)
    loops = torch.arange(rows * looped // 2 + looped * (rows == 1), dtype=torch.int32)
    ptr, index, position, ids = planner.sort_edges(row, node, rows, len(loops))
    key = torch.cat([row.masked_fill((row == node) & looped, rows), loops])
    order, used = key.argsort(stable=True), int((key < rows).sum())
    assert position.tolist() == order.tolist()
    assert index.equal(torch.cat([node, loops])[order])
    assert ids.tolist() == torch.cat([torch.arange(edges), -1 - loops])[order].tolist()
    assert ptr.tolist() == [0, *key.bincount(minlength=rows)[:rows].cumsum(0).tolist()]

    ordered = planner.compress_edges(key[order][:used].contiguous(), rows)
    assert ordered[0].equal(ptr)
    assert ordered[1].tolist() == list(range(used))

    weight, of_row, of_node = torch.rand(len(key)), torch.rand(rows), torch.rand(rows)
    expected = (weight[order] * of_node[index])[:used] * of_row[key[order][:used]]
    weighed = planner.weigh_slots(ptr, index, position, weight, of_row, of_node)
    torch.testing.assert_close(weighed[:used], expected)


@pytest.mark.parametrize("seed", range(30))
def test_a_work_list_covers_each_slot_once(monkeypatch, seed):
    monkeypatch.setattr(
        "dropmessage_kernels.graph.work.UNSORTED_SLOTS", unsorted := 50 * (seed % 4)
    )
    torch.manual_seed(seed)
    hub_edges, degree = 1 + seed % 7, (torch.rand(1 + seed) ** 6 * 10 * seed).int()
    ptr = torch.cat([degree.new_zeros(1), degree.cumsum(0)]).int()
    slots = int(ptr[-1]) + seed % 3  # with replaced self-loops at the end
    work = list_work(ptr, slots, slots if seed % 2 else int(degree.max()), hub_edges)

    segments = work.segments.tolist()
    lengths = [end - begin for begin, end, _, _ in segments]
    is_left = max(lengths) <= 1 or (slots <= unsorted and not len(work.hubs))
    assert is_left or lengths == sorted(lengths, reverse=True)
    of_piece = {piece: (begin, end, row) for begin, end, row, piece in segments}
    rows = [(row, list(range(begin, end))) for begin, end, row, piece in segments if piece < 0]
    for row, first, last in work.hubs.tolist():
        if first < last < work.pieces:
            assert {of_piece[piece][2] for piece in range(first, last)} == {row}
            rows.append((row, [s for p in range(first, last) for s in range(*of_piece[p][:2])]))
    assert sorted(rows) == [(r, list(range(ptr[r], ptr[r + 1]))) for r in range(len(degree))]
    assert sum(lengths) == ptr[-1]
    assert all(end - begin <= hub_edges for begin, end, _, piece in segments if piece < 0)
