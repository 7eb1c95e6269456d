"""The flags that travel in groups. None means that the user left the choice to us."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

if TYPE_CHECKING:
    from widelimit.data.request import Request

Limit = Annotated[int | None, Option(min=1, metavar="N", help="Use a seeded sample that keeps the classes' shares.")]
Task = Annotated[str | None, Option(metavar="classify|regress", help="Default: inferred from the target.")]
Ignore = Annotated[list[str] | None, Option(metavar="COLUMN", help="Leave this column out. Repeatable.")]
Keep = Annotated[list[str] | None, Option(metavar="COLUMN", help="It is no row identifier. Repeatable.")]
Categorical = Annotated[list[str] | None, Option(metavar="COLUMN", help="Its values are names. Repeatable.")]
Size = Annotated[str | None, Option(metavar="N|HxW", help="Resize images to this. Default: about 32 if large.")]
Net = Annotated[
    str | None,
    Option(
        metavar="NAME|FILE.json",
        help="myrtle5, myrtle7, myrtle10, pyramid5, pyramid7, pyramid10, mlp, or any depth as in wide_resnet16, "
        "convnet3, transformer2 and gnn3. Default: chosen for the data.",
    ),
]
ActivationName = Annotated[str | None, Option(metavar="NAME", help="A preset's activation. Default: relu.")]
Preprocess = Annotated[
    str,
    Option(
        metavar="auto|zca|standard|none",
        help="auto: zca for image presets, none for patches, tokens and graphs, else standard.",
    ),
]
Engine = Annotated[str, Option(metavar="auto|cpu|gpu|reference", help="What computes the kernel.")]
MemorySize = Annotated[str | None, Option(metavar="SIZE", help="Such as 2GB. Default: most of what is free.")]


@dataclass(frozen=True)
class Recipe:
    """What is fitted."""

    task: Task = None
    ignore: Ignore = None
    keep: Keep = None
    categorical: Categorical = None
    group: Annotated[
        str | None, Option(metavar="COLUMN", help="Hold out whole groups of rows, such as a patient's. It is no input.")
    ] = None
    order: Annotated[str | None, Option(metavar="COLUMN", help="Hold out the latest rows by this date or number.")] = (
        None
    )
    size: Size = None
    limit: Limit = None
    seed: Annotated[
        int, Option(min=0, metavar="N", help="The seed of --limit, a table's search, --features and --patches.")
    ] = 0
    net: Net = None
    activation: ActivationName = None
    kind: Annotated[str | None, Option(metavar="ntk|nngp", help="Default: nngp for image presets, else ntk.")] = None
    features: Annotated[
        int | None, Option(min=1, metavar="N", help="Use this many features of small networks, not the exact kernel.")
    ] = None
    width: Annotated[int | None, Option(min=1, metavar="N", help="Their width, or the filters of --patches.")] = None
    patches: Annotated[bool, Option("--patches", help="Use filters taken from the training images.")] = False
    backbone: Annotated[
        str | None,
        Option(metavar="NAME|DIR", help="Use the features of this pretrained model, such as facebook/dinov2-small."),
    ] = None
    preprocess: Preprocess = "auto"
    ridge: Annotated[str, Option(metavar="auto|NUMBER", help="auto chooses it on the training data.")] = "auto"
    flips: Annotated[bool, Option("--flips", help="Also train on each image's mirror.")] = False
    augment: Annotated[
        int, Option(min=0, metavar="N", help="Average over N shifted or cropped copies of each image.")
    ] = 0
    solver: Annotated[str | None, Option(metavar="cholesky|cg|boosting|flow", help="Default: by size.")] = None
    time: Annotated[float | None, Option(metavar="T", help="When the flow stops. Default: inf.")] = None
    block_size: Annotated[int | None, Option(min=1, metavar="M", help="The samples in a block of boosting.")] = None


@dataclass(frozen=True)
class Distilling:
    """What is distilled, and how."""

    per_class: Annotated[int | None, Option(min=1, metavar="N", help="How many samples to make for each class.")] = None
    samples: Annotated[int | None, Option(min=1, metavar="N", help="How many to make, if the target is values.")] = None
    steps: Annotated[int | None, Option(min=0, metavar="N", help="Of the descent. Default: 1,000.")] = None
    batch: Annotated[
        int | None, Option(min=1, metavar="N", help="The data that a step sees. Default: 64 images, or 1,024 rows.")
    ] = None
    rate: Annotated[float, Option(metavar="NUMBER", help="The first step, as a share of each value's spread.")] = 0.1
    ridge: Annotated[float, Option(metavar="NUMBER", help="Of the fit to the distilled samples.")] = 1e-6
    seed: Annotated[
        int, Option(min=0, metavar="N", help="The seed of the start, the batches and the held-out part.")
    ] = 0
    task: Task = None
    ignore: Ignore = None
    keep: Keep = None
    categorical: Categorical = None
    size: Size = None
    net: Net = None
    activation: ActivationName = None
    kind: Annotated[str, Option(metavar="ntk|nngp", help="The kernel. Default: ntk.")] = "ntk"
    preprocess: Preprocess = "auto"
    engine: Engine = "auto"
    memory: MemorySize = None


@dataclass(frozen=True)
class Reading:
    """How DATA is read."""

    split: Annotated[
        str | None, Option(metavar="NAME", help="The split to read. Default: train to fit, otherwise test.")
    ] = None
    encoding: Annotated[str | None, Option(metavar="NAME", help="A text file's, such as cp1252. Default: UTF-8.")] = (
        None
    )
    delimiter: Annotated[
        str | None, Option(metavar="CHARACTER|tab|space", help="Between a text file's fields. Default: found.")
    ] = None
    decimal: Annotated[str | None, Option(metavar=".|,", help="The decimal mark, for numbers such as 1,234.")] = None
    dates: Annotated[str | None, Option(metavar="dmy|mdy|ymd", help="The order in dates such as 01/02/03.")] = None
    header: Annotated[int | None, Option(min=0, metavar="N", help="The line of the columns' names, or 0 for none.")] = (
        None
    )
    sheet: Annotated[str | None, Option(metavar="NAME", help="A workbook's sheet.")] = None

    def request(self, path: Path, target: str | None = None) -> "Request":
        from widelimit.data.request import Request

        return Request(path, target, **asdict(self))


@dataclass(frozen=True)
class Placement:
    """Where and whether the work runs. It does not change the model."""

    engine: Engine = "auto"
    store: Annotated[Path | None, Option(metavar="DIR", help="Keep kernel entries here, to resume or reuse them.")] = (
        None
    )
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help="Compute on this Dask scheduler's workers.")] = None
    memory: MemorySize = None
    no_cache: Annotated[
        bool, Option("--no-cache", help="Neither keep nor use the factored matrix that standard deviations need.")
    ] = False
    dry_run: Annotated[
        bool, Option("--dry-run", help="Print the path and the expected time, memory and disk, and stop.")
    ] = False

    @property
    def settings(self) -> dict[str, object]:
        """An estimator's."""
        return {"store": self.store, "client": self.scheduler, "memory": self.memory}
