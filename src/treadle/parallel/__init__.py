"""Devices and processes: the layout, joining a cluster, and agreeing across it."""

from treadle.parallel._agreement import barrier, gather, is_leader, on_leader, to_host
from treadle.parallel._cluster import join_cluster
from treadle.parallel._layout import Layout

__all__ = ["Layout", "barrier", "gather", "is_leader", "join_cluster", "on_leader", "to_host"]
