"""Products in linear time: where a formula is smooth over two boxes of points, grids of nodes stand for the points."""
