"""Which cache slot holds which token. Sequences that begin alike, in one version and scope, share slots."""

from collections import OrderedDict
from dataclasses import dataclass, field

from liveloop_policies.language.cache_scope import CacheScope

Key = int | tuple[str, int]  # a token, alone or with who may find it


def key_of(scope: CacheScope, position: int, token: int) -> Key:
    """A name on one token is enough, since all that follows is reached only through it."""
    if position == scope.shared:
        return scope.owner, token
    if position == 0:
        return scope.salt, token
    return token


@dataclass(eq=False, slots=True)
class Node:
    slot: int = -1
    key: Key = -1
    parent: "Node | None" = None
    users: int = 0
    children: dict[Key, "Node"] = field(default_factory=dict)


class PrefixCache:
    """A trie of tokens per version. Slots that nobody uses are reclaimed, the longest idle first."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._roots: dict[int, Node] = {}
        self._idle: OrderedDict[Node, None] = OrderedDict()  # a child always stands before its parent
        self._freed: list[int] = []
        self._ever_used = 0

    @property
    def available(self) -> int:
        return self._capacity - self._ever_used + len(self._freed) + len(self._idle)

    def root(self, version: int) -> Node:
        return self._roots.setdefault(version, Node())

    def follow(self, parent: Node, key: Key) -> Node | None:
        """Take a share of the token's slot, if it is cached."""
        if node := parent.children.get(key):
            node.users += 1
            self._idle.pop(node, None)
        return node

    def add(self, parent: Node, key: Key) -> Node:
        parent.children[key] = node = Node(self._take_slot(), key, parent, users=1)
        return node

    def release(self, tip: Node) -> None:
        node = tip
        while node.parent:
            node.users -= 1
            if not node.users:
                self._idle[node] = None
            node = node.parent

    def forget(self, version: int) -> None:
        """Drop a version that no sequence uses."""
        root = self._roots.pop(version, None)
        parents = [root] if root else []
        while parents:
            children = parents.pop().children
            for node in children.values():
                del self._idle[node]
                self._freed.append(node.slot)
                parents.append(node)
            children.clear()

    def _take_slot(self) -> int:
        if self._freed:
            return self._freed.pop()
        if self._ever_used < self._capacity:
            self._ever_used += 1
            return self._ever_used - 1
        leaf, _ = self._idle.popitem(last=False)
        if leaf.parent:
            del leaf.parent.children[leaf.key]
        return leaf.slot
