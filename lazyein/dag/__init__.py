"""What lies beneath `LazyTensor`: the graph of its nodes, and the way from that graph to a program."""

import sys

from lazyein.dag import blueprint, columns, pickling, products

# The names under which the pickles of 0.1.0 know these modules.
for _name, _module in {"blueprint": blueprint, "columns": columns, "node": pickling, "routes": products}.items():
    sys.modules[f"lazyein.lazy.{_name}"] = _module
