"""The cheapest cut through a network, by augmenting paths."""

from collections import defaultdict
from collections.abc import Hashable, Iterable


class Network:
    def __init__(self, edges: Iterable[tuple[Hashable, Hashable, float]]) -> None:
        # For each node, how much more may flow into it from each neighbour.
        self._room: defaultdict[Hashable, dict[Hashable, float]] = defaultdict(dict)
        for start, end, capacity in edges:
            self._room[end][start] = self._room[end].get(start, 0) + capacity
            self._room[start].setdefault(end, 0)

    def reaching(self, source: Hashable, sink: Hashable) -> set[Hashable]:
        """The sink's side of the cheapest cut, and of several such cuts the smallest."""
        room, closed = self._room, {sink}
        for last in list(room[sink]):
            # Paths are sought backwards, and are short where most nodes border on the source.
            while room[sink][last] > 0 and last not in closed:
                onward = self._search(last, source, closed)
                if source not in onward:
                    closed.update(onward)  # No flow will ever reach these.
                    break
                path = [source]
                while path[-1] != last:
                    path.append(onward[path[-1]])
                steps = list(zip(path, [*path[1:], sink], strict=True))
                flow = min(room[end][start] for start, end in steps)
                for start, end in steps:
                    room[end][start] -= flow
                    room[start][end] += flow
        return closed

    def _search(
        self, last: Hashable, source: Hashable, closed: set[Hashable]
    ) -> dict[Hashable, Hashable]:
        """For each node that was found, the next one on its way to `last`."""
        onward, queue = {last: last}, [last]
        for node in queue:
            for earlier, room in self._room[node].items():
                if room > 0 and earlier not in onward and earlier not in closed:
                    onward[earlier] = node
                    if earlier == source:
                        return onward
                    queue.append(earlier)
        return onward
