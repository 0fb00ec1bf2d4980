"""The keys of a recipe's loaders. The text under each is its reference."""

from typing import Annotated, Any, Literal

from pydantic import ByteSize, Field, NonNegativeInt, PositiveInt, model_validator

from composer_lm.recipe import limits
from composer_lm.recipe.places import BadKey
from composer_lm.recipe.section import Section, Seed
from data_tools.common.storage import is_url

Rows = Annotated[int, Field(gt=0, le=limits.EPOCH_ROWS)]


class Stream(Section):
    local: str | None = None
    """As in the dataset. With `remote`, it defaults to the dataset's."""
    remote: str | None = None
    """As in the dataset."""
    split: str | None = None
    """Default: the dataset's."""
    proportion: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
    """Its share of the rows, relative to the others'. Give it to all or to none. 0 keeps a stream for a later phase."""
    repeat: Annotated[float, Field(gt=0, le=limits.REPEATS)] | None = None
    """Or how many times an epoch takes its rows; it may be a fraction."""
    choose: Rows | None = None
    """Or how many of its rows an epoch takes."""

    @property
    def weight(self) -> dict[str, float]:
        return self.model_dump(include={"proportion", "repeat", "choose"}, exclude_none=True)

    @model_validator(mode="after")
    def _check(self) -> "Stream":
        _check_places(self.local, self.remote)
        if len(self.weight) > 1:
            raise ValueError(f"{' and '.join(self.weight)} both weigh this stream. Keep one.")
        return self


def _check_places(local: str | None, remote: str | None) -> None:
    if not local and not remote:
        raise ValueError("no data is named. Set `local` to a folder of shards, or `remote` to their URL.")
    if local and is_url(local):
        raise BadKey("local", f"{local} is a URL. Give it as `remote` (variables.data_remote).")


class Dataset(Section):
    local: str | None = None
    """The converter's output folder. With `remote`, the folder under which shards are cached."""
    remote: str | None = None
    """The converter's output in object storage, or on a slow disk."""
    split: str | None = "train"
    """`train`, `val` or `test`. Null for another converter's shards that have no split folders."""
    streams: dict[str, Stream] = {}
    """Several sets of shards to mix, by name. `local` is then only where the remote ones are cached."""
    epoch_size: Rows | None = None
    """The rows in an epoch. The next one continues where it ends. Default: as many as there are."""
    shuffle: bool = False
    """Take the rows in a new order each epoch."""
    shuffle_seed: Seed | None = None
    """Default: the recipe's `seed`."""
    shuffle_algo: Literal["py1e", "py1br", "py1s", "py2s", "naive"] = "py1e"
    """One of StreamingDataset's shuffles."""
    shuffle_block_size: PositiveInt = 1 << 18
    """How many rows are mixed with each other. Their shards should fit in the cache together."""
    num_canonical_nodes: PositiveInt = 1
    """Part of the order, whatever the real node count. Without streams, a multiple of it spares nodes downloads."""
    cache_limit: ByteSize | None = None
    """The most disk that cached shards may take, as in `20gb`."""
    predownload: NonNegativeInt = 8
    """Shards are downloaded at least this many batches ahead. 0 downloads each only when it is needed."""
    eos_token_id: NonNegativeInt | None = None
    """In another converter's shards, the token that ends a document. Default: the tokenizer's EOS."""
    bos_token_id: NonNegativeInt | None = None
    """Or the token that begins one."""

    def shuffling(self, seed: int) -> dict[str, Any]:
        """The settings of its order, under a recipe with this `seed`."""
        named = self.model_dump(include={"shuffle", "shuffle_algo", "shuffle_block_size", "num_canonical_nodes"})
        return named | {"shuffle_seed": seed if self.shuffle_seed is None else self.shuffle_seed}

    @model_validator(mode="after")
    def _check(self) -> "Dataset":
        streams = list(self.streams.values())
        if not streams:
            _check_places(self.local, self.remote)
        elif self.remote:
            raise BadKey("remote", "with `streams`, each names its own data. Move it into a stream.")
        if streams and all(stream.proportion == 0 for stream in streams):
            raise BadKey("streams", "every `proportion` is 0, so there is nothing to read. Raise one.")
        if len({stream.proportion is None for stream in streams if stream.proportion != 0}) > 1:
            raise BadKey("streams", "only some have a `proportion`. Give it to all, or use `repeat` or `choose`.")
        if self.eos_token_id is not None and self.bos_token_id is not None:
            raise BadKey("bos_token_id", "this and eos_token_id both say where documents meet. Keep one.")
        if self.epoch_size and any(stream.repeat or stream.choose for stream in streams):
            raise BadKey("epoch_size", "`repeat` and `choose` set that already. Remove it, or use `proportion`.")
        return self


class Loader(Section):
    name: Literal["text"] = "text"
    """The kind of rows."""
    dataset: Dataset
    """Where the rows are, and their order."""
    num_workers: Annotated[int, Field(ge=0, le=limits.WORKERS)] = 0
    """Processes that read rows for each rank. The order does not depend on it."""


class TrainLoader(Loader):
    drop_last: bool = True
    """Leave out the rows that do not fill an epoch's last batch. If false, that batch is smaller."""


class EvalLoader(Loader):
    label: str | None = None
    """What its metrics' names begin with. Default: the split's name."""
    optional: bool = False
    """If the shards lack this split, warn and train without it."""
    max_rows: PositiveInt | None = None
    """Score only this many rows: the first, or with `shuffle` a sample that stays the same."""

    @property
    def prefix(self) -> str:
        return self.label or self.dataset.split or "val"

    @model_validator(mode="after")
    def _check_exact(self) -> "EvalLoader":
        if self.dataset.epoch_size or any(stream.weight for stream in self.dataset.streams.values()):
            raise BadKey("dataset", "evaluation counts each row once. Remove epoch_size and the streams' weights.")
        return self
