"""How large a cache must be for each shard to be downloaded once in a pass. No torch here."""

from collections.abc import Sequence
from dataclasses import replace

from composer_lm.data.epoch_order import Shuffling
from composer_lm.data.source import Source

# The rows over which each shuffle spreads its reading at one time, in shuffle blocks. The other two keep to one shard.
_BLOCKS = {"py1e": 1.25, "py1br": 2.5, "naive": float("inf")}


def bytes_in_use(sources: Sequence[Source], shuffling: Shuffling, pieces: int, canonical_nodes: int) -> int:
    """The most bytes of these streams that are begun and not finished, on a node that reads for `canonical_nodes`."""
    window = _BLOCKS.get(shuffling.shuffle_algo, 0) * shuffling.shuffle_block_size / pieces if shuffling.shuffle else 0
    total = 0
    for index in (source.entries for source in sources if source.cache):
        stream, next_shards = sum(index.sizes), 2 * max(index.sizes)
        total += int(min(stream, canonical_nodes * (window * stream / sum(index.rows) + next_shards)))
    return total


def small_cache_warning(
    limit: int, mixes: Sequence[Sequence[Source]], shuffling: Shuffling, pieces: int, canonical_nodes: int
) -> str | None:
    """A warning if the cache is too small for any of `mixes`, the sets of streams that are read together."""

    def needed(block_size: int) -> int:
        settings = replace(shuffling, shuffle_block_size=block_size)
        return max(bytes_in_use(sources, settings, pieces, canonical_nodes) for sources in mixes)

    if limit >= (least := needed(shuffling.shuffle_block_size)):
        return None
    smaller = (1 << power for power in reversed(range(shuffling.shuffle_block_size.bit_length())))
    block_size = next((size for size in smaller if needed(size) <= limit), None)
    other_fix = f", or for a new run set shuffle_block_size={block_size}, which mixes fewer rows" if block_size else ""
    size = f"{-(-least // 1000)}kb" if least < 10**7 else f"{-(-least // 10**6)}mb"
    return (
        f"{limit:,} bytes do not hold the shards that are read together, so each would be downloaded many times. "
        f"Raise it to {size}{other_fix}."
    )
