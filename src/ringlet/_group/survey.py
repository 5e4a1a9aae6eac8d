"""Measuring the paths between members."""

from ringlet._group.node import Node
from ringlet._group.topology import ClusterTopology, Link
from ringlet._network import speed


class Survey:
    def __init__(self, node: Node) -> None:
        self._node = node
        speed.serve(node.channels)

    def snapshot(self) -> ClusterTopology:
        """On the node's thread."""
        node, membership = self._node, self._node.core.membership
        linked = {peer.card.id: peer for peer in node.mesh.linked() if peer.card}
        members = membership.view.members if membership else tuple(sorted([node.id, *linked]))
        order = membership.view.order if membership else tuple(range(len(members)))
        pairs = [(a, b) for b in range(len(members)) for a in range(b)]
        links = tuple(Link(pair, ("", ""), ("", ""), None) for pair in pairs)
        return ClusterTopology(tuple(map(node.member, members)), links, members.index(node.id), order)
