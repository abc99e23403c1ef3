"""Which of a folder's shards are its own, as far as the files can tell."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache

import pyarrow.compute as pc

from metalocus.cache.manifest import Manifest, in_words
from metalocus.cache.shard import DiskShard


def agree(one: Manifest, other: Manifest) -> bool:
    """Whether results made under the two may be mixed."""
    return (one.behaviour is None) == (other.behaviour is None) and not one.differences(other)


def foreign_shards(manifest: Manifest, shards: Sequence[DiskShard]) -> dict[DiskShard, str]:
    """The shards that were not made as `manifest` says, each with the reason."""

    @cache
    def judge(copy: bytes) -> str | None:
        theirs = next(shard.manifest for shard in shards if shard.manifest_copy == copy)
        return None if agree(manifest, theirs) else in_words(manifest.differences(theirs)) or "another format"

    def reason(shard: DiskShard) -> str | None:
        if shard.manifest_copy is not None:
            return judge(shard.manifest_copy)
        if manifest.format1_shards is not None:
            return None if shard.name in manifest.format1_shards else "format 1"
        return misfit(manifest, shard)

    return {shard: why for shard in shards if (why := reason(shard))}


def misfit(manifest: Manifest, shard: DiskShard) -> str | None:
    """What a format 1 shard, which does not say how it was made, shows of other settings."""
    sites = {name.removeprefix("prompt/") for name in shard.tensor_names if name.startswith("prompt/")}
    if sites != set(manifest.sites):
        return "other sites"
    if shard.width(f"prompt/{manifest.sites[0]}") != manifest.d_model:
        return "another model's width"
    lengths = pc.list_value_length(shard.table["token_ids"]).to_numpy()
    cut_off = shard.table["stop"].to_numpy() == "length"
    if (lengths > manifest.max_new_tokens).any() or (lengths[cut_off] != manifest.max_new_tokens).any():
        return "another max_new_tokens"
    return None


def contradicting(shards: Sequence[DiskShard]) -> list[DiskShard]:
    """The format 1 shards that share a question with another. A capture computes each only once."""
    holders = defaultdict(list)
    for shard in shards:
        for key in shard.keys:
            holders[key].append(shard)
    return list(dict.fromkeys(shard for sharing in holders.values() if len(sharing) > 1 for shard in sharing))
