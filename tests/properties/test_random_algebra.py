"""Random trees of structured matrices equal the same program on dense tensors, and so do their gradients."""

import lazyein as le
from tests.support.algebra import DENSE, LAZY, random_selection
from tests.support.checks import assert_matches, assert_matches_with_gradients, randn
from tests.support.choices import for_all


@for_all(random_selection, spread=100)
def test_tree_of_structures_equals_dense_torch(programs):
    tree, selection = programs
    inputs = {}
    lazy, dense = tree.run(LAZY, inputs), tree.run(DENSE, inputs)
    v, u = randn(dense.shape[-1], 2, requires_grad=True), randn(2, 1, 1, 3, dense.shape[-2])
    assert_matches(lazy, dense, 1e-9)
    assert_matches(selection.run(LAZY, inputs), selection.run(DENSE, inputs), 1e-9)
    assert_matches(lazy.diagonal(0, -2, -1), dense.diagonal(0, -2, -1), 1e-9)
    assert_matches(u @ lazy, u @ dense, 1e-9)
    assert_matches_with_gradients(lazy @ v, dense @ v, [*inputs.values(), v], 1e-9)
    assert_matches_with_gradients(lazy @ le.lazify(v), dense @ v, [*inputs.values(), v], 1e-9)
