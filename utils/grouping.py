"""Disjoint sets (union-find), and connected components."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

T = TypeVar("T")
Key = TypeVar("Key", bound=Hashable)
Member = TypeVar("Member", bound="SetMember")


class SetMember:
    """One element of a union-find. Setting the `parent` of a root merges its set into another."""

    parent: Any = None

    @property
    def root(self: Member) -> Member:
        root = self
        while root.parent:
            root.parent = root.parent.parent or root.parent
            root = root.parent
        return root


def connected(items: Iterable[tuple[T, Iterable[Hashable]]]) -> list[list[T]]:
    """Group the items that share a key, directly or through others. Order is kept."""
    members: dict[SetMember, T] = {}
    first_with: dict[Hashable, SetMember] = {}
    for item, keys in items:
        members[member := SetMember()] = item
        for key in keys:
            if (other := first_with.setdefault(key, member).root) is not member.root:
                member.root.parent = other
    return [[members[m] for m in group] for group in group_by(members, lambda m: m.root).values()]


def group_by(items: Iterable[T], key: Callable[[T], Key]) -> dict[Key, list[T]]:
    groups: dict[Key, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups
