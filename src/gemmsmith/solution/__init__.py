"""How to compute: frozen parameters, what they derive, and why one is refused."""

from gemmsmith.solution.checks import Geometry, geometry
from gemmsmith.solution.cooperative import CooperativeGeometry
from gemmsmith.solution.mover import MoverGeometry
from gemmsmith.solution.parameters import Solution
from gemmsmith.solution.ring import RingGeometry

__all__ = ["CooperativeGeometry", "Geometry", "MoverGeometry", "RingGeometry", "Solution", "geometry"]
