"""The kinds of nest: what becomes of the value of each pair. A nest has the first kind here that matches it."""

from lazyein.backends.kinds.base import Kind
from lazyein.backends.kinds.collection import Collection
from lazyein.backends.kinds.reduction import Reduction
from lazyein.backends.kinds.scattering import Scattering
from lazyein.backends.kinds.selection import Selection

KINDS: tuple[type[Kind], ...] = (Scattering, Collection, Selection, Reduction, Kind)
