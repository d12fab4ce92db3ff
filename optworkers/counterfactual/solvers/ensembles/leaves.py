"""Lists the leaves that a box can reach within its budget.

A list holds only the trees that have several such leaves. Each tree is a header of `TREE_WORDS`:
its number, its leaf at the box's cheapest point, and its length. Then each leaf is its node, its
number of literals, and the literals that the box does not imply.
"""

from optworkers._jit.decorators import inline, subroutine
from optworkers._util.arrays import Floats
from optworkers.counterfactual.models.ensembles.ensemble import Forest, Subsets
from optworkers.counterfactual.solvers.ensembles.boxes import is_spare, price_subset
from optworkers.counterfactual.solvers.ensembles.state import (
    ONE,
    BinBox,
    Factual,
    Grid,
    Leaves,
    index,
    signed,
)

TREE_WORDS, LEAF_WORDS = 3, 2
NO_LEAF = -1  # as the end of a list: rounding has put the cheapest point itself over the budget

TREE, LEAF = index(TREE_WORDS), index(LEAF_WORDS)


@subroutine
def walk_trees(
    forest: Forest,
    subsets: Subsets,
    grid: Grid,
    row: Factual,
    box: BinBox,
    leaves: Leaves,
    settled: Floats,
    budget: float,
    spare_changes: int,
) -> int:
    """List the leaves at the start of `words`, nearer ones first, and return the list's end."""
    words, price, first_subset = leaves.words, leaves.price, len(grid.start)
    write, stamp, has_cap = index(0), leaves.seen[-1], spare_changes < len(row.fees)
    for tree, root in enumerate(forest.roots):
        head, current, n_leaves = write, NO_LEAF, 0
        write += TREE
        node, depth, n_pending = index(root), index(0), index(0)
        total, changes = 0.0, 0
        while True:
            left = index(forest.child[node])
            if left:
                feature, near = forest.feature[node], left
                if row.is_empty[feature]:
                    node = left + index(not forest.empty_left[node])
                    continue
                if forest.literal[left] >= first_subset:
                    for child in (left, left + ONE):
                        literal = signed(forest.literal[child])
                        price[literal] = price_subset(grid, subsets, row, box, price, literal)
                before = max(price[forest.replaced[left]], 0.0)
                near += index(price[forest.literal[left]] > before)
                far = left + left + ONE - near
                # The far child waits. What it costs is written in any case, to save a branch.
                extra = price[forest.literal[far]] - max(price[forest.replaced[far]], 0.0)
                leaves.pending_node[n_pending], leaves.pending_depth[n_pending] = far, depth
                leaves.path_price[n_pending] = total + max(extra, 0.0)
                leaves.path_changes[n_pending] = changes
                n_pending += index(total + extra < budget)
                total += max(price[forest.literal[near]], 0.0) - max(
                    price[forest.replaced[near]], 0.0
                )
                leaves.path_literal[depth] = forest.literal[near]
                node, depth = near, depth + ONE
                continue
            if total < budget:
                stamp += 1
                end = write + LEAF
                while depth:
                    depth -= ONE
                    literal = leaves.path_literal[depth]
                    side = grid.side_of[literal]
                    words[end] = literal
                    end += index((leaves.seen[side] != stamp) & (price[literal] >= 0))
                    leaves.seen[side] = stamp
                words[write], words[write + ONE] = node, end - write - LEAF
                write, n_leaves = end, n_leaves + 1
                current = signed(node) if total <= 0 else current
            while n_pending:
                n_pending -= ONE
                node, depth = (
                    index(leaves.pending_node[n_pending]),
                    index(leaves.pending_depth[n_pending]),
                )
                total, changes = leaves.path_price[n_pending], leaves.path_changes[n_pending]
                literal = forest.literal[node]
                if has_cap and price[literal] > 0 and price[forest.replaced[node]] <= 0:
                    changes += is_spare(grid, row, box, signed(grid.side_of[literal] >> 1))
                is_empty = (
                    literal < first_subset
                    and grid.entry[literal] > -grid.start[forest.opposite[node]]
                    and price[literal] > 0
                )
                if changes <= spare_changes and not is_empty:
                    leaves.path_literal[depth] = literal
                    depth += ONE
                    break
            else:
                break
        if current == NO_LEAF:
            leaves.seen[-1] = stamp
            return NO_LEAF
        write = _close_tree(forest, leaves, settled, head, write, tree, current, n_leaves)
    leaves.seen[-1] = stamp
    return signed(write)


@subroutine
def filter_leaves(
    forest: Forest,
    subsets: Subsets,
    grid: Grid,
    row: Factual,
    box: BinBox,
    leaves: Leaves,
    settled: Floats,
    budget: float,
    source: tuple[int, int],
    target: int,
) -> int:
    """Copy what is left of a parent's list to `target`, which may be the same place."""
    words, price, first_subset = leaves.words, leaves.price, len(grid.start)
    read, write = index(source[0]), index(target)
    while read < index(source[1]):
        tree, tree_end = signed(words[read]), read + words[read + index(2)]
        head, current, n_leaves = write, NO_LEAF, 0
        read, write = read + TREE, write + TREE
        while read < tree_end:
            node, leaf_end = words[read], read + LEAF + words[read + ONE]
            read, end, total = read + LEAF, write + LEAF, 0.0
            while read < leaf_end:
                literal = words[read]
                if literal >= first_subset:
                    price[literal] = price_subset(grid, subsets, row, box, price, signed(literal))
                words[end] = literal
                end += index(price[literal] >= 0)
                total += price[literal]
                read += ONE
            words[write], words[write + ONE] = node, end - write - LEAF
            write = end if total < budget else write
            n_leaves += total < budget
            current = signed(node) if total <= 0 else current
        if current == NO_LEAF:
            return NO_LEAF
        write = _close_tree(forest, leaves, settled, head, write, tree, current, n_leaves)
    return signed(write)


@inline
def sense_of(row: Factual, leaves: Leaves, score: int) -> int:
    """1 if a score must rise from the box's cheapest point, -1 if it must fall, and else 0."""
    return int(leaves.scores[score] < row.lower[score]) - (leaves.scores[score] > row.upper[score])


@inline
def _close_tree(
    forest: Forest,
    leaves: Leaves,
    settled: Floats,
    head: int,
    end: int,
    tree: int,
    current: int,
    n_leaves: int,
) -> int:
    """Add the tree to the scores, and drop it from the list if it has only one leaf."""
    score = forest.tree_score[tree]
    leaves.scores[score] += forest.value[current]
    settled[score] += forest.value[current] * (n_leaves == 1)
    words = leaves.words
    words[head], words[head + ONE], words[head + index(2)] = tree, current, end - head
    return head if n_leaves == 1 else end
