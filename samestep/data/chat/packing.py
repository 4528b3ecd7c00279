"""Best-fit packing of whole examples into rows."""

from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence


def pack(lengths: Sequence[int], seq_len: int) -> list[list[int]]:
    """Group the indices of `lengths`, each from 1 to `seq_len`, into rows of at most `seq_len` tokens.

    Each row starts with the longest example left, and takes the set of others that fits the rest best
    (Gupta and Ho's minimum bin slack). Placing one example at a time would leave a gap of half the shortest
    example in most rows.
    """
    waiting: defaultdict[int, deque[int]] = defaultdict(deque)
    for index, length in enumerate(lengths):
        waiting[length].append(index)
    sizes = sorted(waiting)

    rows = []
    while sizes:
        longest = sizes[-1]
        pattern = _best_fit(seq_len - longest, sizes, waiting)
        pattern = {longest: pattern.pop(longest, 0) + 1, **pattern}

        for _ in range(min(len(waiting[size]) // count for size, count in pattern.items())):
            rows.append([waiting[size].popleft() for size, count in pattern.items() for _ in range(count)])
        for size in pattern:
            if not waiting[size]:
                del sizes[bisect_right(sizes, size) - 1]

    # Back to the order of the file, near enough, so that the first rows are not all of long examples.
    return [sorted(row) for row in sorted(rows)]


def _best_fit(room: int, sizes: list[int], waiting: Mapping[int, deque[int]]) -> dict[int, int]:
    """How many examples of each size come nearest to filling `room`, beside one of the longest."""
    within_room = (2 << room) - 1
    totals = 1  # bit n is set when some of the examples tried add up to n
    tried: list[tuple[int, int]] = []  # a size, and the totals before it

    # Long examples go first, to keep the short ones for the gaps that nothing else fills.
    for position in reversed(range(bisect_right(sizes, room))):
        size = sizes[position]
        for _ in range(min(len(waiting[size]) - (size == sizes[-1]), room // size)):
            tried.append((size, totals))
            totals |= (totals << size) & within_room
        if totals >> room:
            break

    chosen: dict[int, int] = {}
    total = totals.bit_length() - 1
    for size, before in reversed(tried):
        if not before >> total & 1:
            chosen[size] = chosen.get(size, 0) + 1
            total -= size
    return chosen
