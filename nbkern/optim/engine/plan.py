"""Tables and launches for lists of arrays."""

import itertools
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from nbkern.dispatch.call import Call
from nbkern.dispatch.lists import placed
from nbkern.dispatch.overlap import same_elements
from nbkern.memory.array import Array, copy_into, packed
from nbkern.memory.layout import Layout, dense_like
from nbkern.memory.transfer import upload_constant
from nbkern.optim.engine.columns import Column, Places
from nbkern.optim.engine.kernel import THREADS, Sweep, chunk_for, kernel
from nbkern.runtime.devices import Device
from nbkern.runtime.kernel import Launch
from nbkern.runtime.usage import Memory

Recipe = Callable[[tuple[np.dtype, ...]], Sweep]
"""The sweep for rows of these types. All of a recipe's sweeps read and write the same columns."""

_MOST_TABLES = 128


class _Group(NamedTuple):
    """The rows that have one combination of types."""

    launch: Launch
    rows: list[int]
    heads: np.ndarray
    row_of_block: Array


class _Shapes(NamedTuple):
    groups: list[_Group]
    blocks: int
    lead: int
    """The column in whose axis order a row is walked: the first that is written, or 0 if none is."""
    crooked: list[tuple[int, int]]
    """The arrays that have gaps or another order, by column and row."""


@lru_cache(maxsize=_MOST_TABLES)
def _shapes(recipe: Recipe, device: Device, layouts: tuple[tuple[Layout, ...], ...]) -> _Shapes:
    rows: list[tuple[Layout, ...]] = list(zip(*layouts, strict=True))
    by_type: dict[tuple[np.dtype, ...], list[int]] = {}
    for i, row in enumerate(rows):
        if row[0].size:
            by_type.setdefault(tuple(each.dtype for each in row), []).append(i)
    written = max((recipe(dtypes).written for dtypes in by_type), default=0)
    lead = -written % len(layouts)
    crooked = [(c, i) for i, row in enumerate(rows) for c, each in enumerate(row) if not each.follows(row[lead].order)]
    groups, blocks = [], 0
    for dtypes, members in by_type.items() if not crooked else ():
        sweep = recipe(dtypes)
        chunk, sizes = chunk_for(sweep, dtypes), np.array([rows[i][0].size for i in members])
        counts = -(-sizes // chunk.size)
        aligned = [all(each.phase % (chunk.width * each.dtype.itemsize) == 0 for each in rows[i]) for i in members]
        heads = np.column_stack([sizes, counts.cumsum() - counts, members, aligned])
        row_of_block = upload_constant(np.repeat(np.arange(len(members), dtype=np.uint32), counts))
        launch = kernel(sweep, dtypes).configure(row_of_block.size, THREADS, blocks)
        groups.append(_Group(launch, members, heads, row_of_block))
        blocks += row_of_block.size
    return _Shapes(groups, blocks, lead, crooked)


class Tables(NamedTuple):
    shapes: _Shapes
    tables: list[Array]
    staged: list[tuple[int, int]]
    """The arrays that have to be copied first. If there are any, there are no tables."""
    memory: Sequence[Memory] = ()

    def run(self, words: Sequence[int]) -> None:
        for group, table in zip(self.shapes.groups, self.tables, strict=True):
            group.launch(table.address, group.row_of_block.address, *words)


@lru_cache(maxsize=_MOST_TABLES)
def _tables(recipe: Recipe, device: Device, *columns: Places) -> Tables:
    shapes = _shapes(recipe, device, tuple([each.layouts for each in columns]))
    staged = set(shapes.crooked)
    for (c, read), written in itertools.product(enumerate(columns[: shapes.lead]), columns[shapes.lead :]):
        for i, j in read.overlapping(written):
            if not (i == j and same_elements(read.array(i), written.array(j))):
                staged.add((c, i))
    if staged:
        return Tables(shapes, [], sorted(staged))
    by_row = np.array([each.addresses for each in columns], np.int64).T
    tables = [upload_constant(np.hstack([each.heads, by_row[each.rows]])) for each in shapes.groups]
    return Tables(shapes, tables, [], [x.owner for x in (*tables, *(each.row_of_block for each in shapes.groups))])


def _find(call: Call, recipe: Recipe, columns: Sequence[Column]) -> Tables:
    return _tables(recipe, call.stream.device, *[each.places for each in columns])


class Planned:
    """A sweep that is ready to `run`, over columns of equal lengths and shapes.

    The arrays that it writes must be separate. They may overlap those that it only reads.
    """

    def __init__(self, call: Call, recipe: Recipe, columns: Sequence[Column]) -> None:
        self._copied_back: list[tuple[Array, Array]] = []
        plan = _find(call, recipe, columns)
        self._staged = bool(plan.staged)
        if plan.staged:
            lists, lead = [list(map(placed, each.layouts, each.places.addresses)) for each in columns], plan.shapes.lead
            for c, i in plan.staged:
                original = lists[c][i]
                lists[c][i] = packed(original, dense_like(columns[lead].layouts[i], original.dtype))
                if 0 < lead <= c:
                    self._copied_back.append((original, lists[c][i]))
            columns = [Column(arrays) for arrays in lists]
            plan = _find(call, recipe, columns)
        self._plan, self._columns, self.blocks = plan, columns, plan.shapes.blocks
        call.use_all("its table", plan.memory, False)

    @property
    def repeatable(self) -> Tables | None:
        """What runs it again on arrays in the same places, if none had to be copied."""
        return None if self._staged else self._plan

    def run(self, *words: int) -> None:
        self._plan.run(words)
        for original, copy in self._copied_back:
            copy_into(original, copy)
