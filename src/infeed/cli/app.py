"""The commands and their options. Each imports what it needs when it runs, so that `--help` is quick."""

import functools
import inspect
import os
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import infeed
from infeed.cli.terminal import DiscreetStream, printable

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
cache = typer.Typer(rich_markup_mode=None)
app.add_typer(cache, name="cache")

_SINGULAR = {"columns": "column", "dims": "dim", "sizes": "size"}
_ARGUMENTS = (
    r"\b(oversize|remainder|max_length|max_segments|budget|columns|dims|fixed|sizes|margin|unplanned|optional|per_step"
    r"|on_error|storage_options)="
)

Data = Annotated[
    list[str],
    Argument(metavar="DATA", help="Files, folders, globs or URLs; FIELD=FILE for each of several aligned files."),
]
PackLength = Annotated[str | None, Option(metavar="LENGTH", help="Pack rows of this length; 512,1024 for two.")]
Keep = Annotated[str, Option(metavar="END", help="What truncation keeps: start or end.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


def _reading_options(
    tokenizer: Annotated[str | None, Option(metavar="NAME", help='"bytes", a Hugging Face name or a folder.')] = None,
    eos: Annotated[bool, Option("--eos", help="End each example with the tokenizer's end token.")] = False,
    chat_template: Annotated[
        Path | None, Option(metavar="FILE", help="A Jinja template to use instead of the tokenizer's.")
    ] = None,
    chat_template_kwargs: Annotated[
        str | None, Option(metavar="JSON", help="Variables for the chat template, as an object.")
    ] = None,
    each_turn: Annotated[bool, Option("--each-turn", help="Make an example of each assistant turn.")] = False,
    tokenize: Annotated[
        list[str] | None, Option(metavar="FIELD", help="Tokenise this field on its own. Repeatable.")
    ] = None,
    column: Annotated[
        list[str] | None, Option(metavar="[FIELD=]COLUMN", help="Keep only this column, as in text=body. Repeatable.")
    ] = None,
    dim: Annotated[list[str] | None, Option(metavar="NAME=FIELD,...", help="Declare a dimension. Repeatable.")] = None,
    fixed: Annotated[list[str] | None, Option(metavar="FIELD", help="A list of constant length. Repeatable.")] = None,
    size: Annotated[
        list[str] | None,
        Option(metavar="[DIM=]FORMULA", help="Sizes from columns, as in 'audio=duration*16000'. Repeatable."),
    ] = None,
    margin: Annotated[
        list[str] | None,
        Option(metavar="[DIM=]N[%]", help="Room beyond the sizes, as in 160 or audio=10%. Repeatable."),
    ] = None,
    unplanned: Annotated[
        list[str] | None, Option(metavar="FIELD[=LENGTH]", help="Pad this field, but plan without it. Repeatable.")
    ] = None,
    optional: Annotated[
        list[str] | None, Option(metavar="FIELD", help="A field that examples may lack. Repeatable.")
    ] = None,
    format: Annotated[str | None, Option(metavar="NAME", help="The format, if the file names do not show it.")] = None,
    split: Annotated[
        str | None, Option(metavar="NAME", help="Read only the files of this split, such as train.")
    ] = None,
    on_error: Annotated[str, Option(metavar="MODE", help="raise at a bad record, or skip and list it.")] = "raise",
    storage_options: Annotated[
        str | None, Option(metavar="JSON", help="For the file system of URLs, as an object.")
    ] = None,
) -> None:
    """The options of every command that reads data. Only this signature is used."""


def _reads_data(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the reading options. Its first parameter gets them, as the arguments of `load`."""
    shared = inspect.signature(_reading_options).parameters
    _, *own = inspect.signature(command).parameters.values()

    @functools.wraps(command)
    def run(**given: Any) -> None:
        from infeed.cli.inputs import load_arguments

        command(load_arguments({name: given.pop(name) for name in shared}), **given)

    run.__signature__ = inspect.Signature([*own, *shared.values()])  # type: ignore[attr-defined]
    return run


def _check_count(value: int | None) -> int | None:
    if value is not None and not 0 < value < 2**31:
        raise typer.BadParameter(f"{value} is not from 1 to {2**31 - 1:,}.")
    return value


def _count(help: str, metavar: str = "N") -> Any:
    return Option(callback=_check_count, metavar=metavar, help=help)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(infeed.__version__)
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Variable-length examples in, batches on devices out."""


@app.command()
@_reads_data
def plan(
    options: dict[str, Any],
    data: Data,
    pack: PackLength = None,
    buckets: Annotated[int | None, _count("Pad to at most K shapes.", "K")] = None,
    dynamic: Annotated[bool, Option("--dynamic", help="Give each shard a shape of its own.")] = False,
    budget: Annotated[
        int | None, _count("Cells in a shard. Default: 16384, or what the largest example needs.")
    ] = None,
    cost: Annotated[
        str | None, Option(metavar="FORMULA", help="The cells of a row, as in 'height*width'. Default: the sum.")
    ] = None,
    rows: Annotated[int | None, _count("Rows in a shard: of Pack, of Fixed in the comparison, else the most.")] = None,
    shards: Annotated[int, _count("Shards in a step.")] = 1,
    per_step: Annotated[int | None, _count("Random examples in a step, which the policy only arranges.")] = None,
    oversize: Annotated[str, Option(metavar="MODE", help="error, drop, truncate or split.")] = "error",
    keep: Keep = "start",
    max_length: Annotated[str | None, Option(metavar="LENGTH", help="Longer examples are oversize.")] = None,
    max_segments: Annotated[int | None, _count("The most examples in a packed row.")] = None,
    remainder: Annotated[str, Option(metavar="MODE", help="pad the last step, or drop it.")] = "pad",
    seed: Annotated[int, Option(metavar="N", help="Of the shuffle.")] = 0,
    mix: Annotated[bool, Option("--mix", help="DATA is a mixture: NAME=DATA for each source, or a file.")] = False,
    weight: Annotated[list[str] | None, Option(metavar="NAME=W", help="A source's weight. Repeatable.")] = None,
    total: Annotated[str | None, Option(metavar="N", help="The length of a mixture's epoch, such as 1e11.")] = None,
    by: Annotated[str | None, Option(metavar="UNIT", help="What weights and total count: tokens or examples.")] = None,
    plot: Annotated[Path | None, Option(metavar="FILE", help="Draw the report, as .png, .svg or .pdf.")] = None,
    json: Json = False,
) -> None:
    """Report on a policy, or compare all four.

    DATA may also be sizes (.npy) or a histogram (CSV with the columns length and count). It is a
    mixture if it ends in .toml, or with --mix, --weight, --total or --by.
    """
    from infeed.cli import inputs, mixtures, report
    from infeed.cli.compare import Settings

    settings = Settings(
        pack=inputs.lengths("--pack", pack),
        buckets=buckets,
        dynamic=dynamic,
        budget=budget,
        rows=rows,
        shards=shards,
        oversize=oversize,
        max_length=inputs.lengths("--max-length", max_length),
        max_segments=max_segments,
        remainder=remainder,
        seed=seed,
        keep=keep,
        per_step=per_step,
    )
    is_mixture = mix or weight or total or by or data[0].lower().endswith(".toml")
    if plot and is_mixture:
        raise ValueError("--plot draws one source, not a mixture. Leave it out, or plot each source.")
    if plot:
        from infeed.cli.plot import check_target, draw

        check_target(plot)
    if is_mixture:
        options |= {"total": mixtures.number("--total", total, "--total 1e11")} if total else {}
        subject = mixtures.open_mixture(data, weight or [], options | ({"by": by} if by else {}))
    else:
        subject = inputs.open_subject(data, options)
    settings = settings.with_cost(cost, subject.dims)
    outcomes = settings.outcomes(subject.sizes, subject.mixture)
    if plot:
        draw(plot, subject, settings, outcomes)
    (report.print_json if json else report.print_text)(subject, settings, outcomes, inputs.tokenizer_of(options))


@app.command()
@_reads_data
def show(
    options: dict[str, Any],
    data: Data,
    examples: Annotated[int, Option("--examples", "-n", callback=_check_count, metavar="N", help="How many.")] = 3,
    first: Annotated[int, Option(metavar="N", help="The number of the first, from 0.")] = 0,
    pack: PackLength = None,
    max_length: Annotated[str | None, Option(metavar="LENGTH", help="Truncate longer examples.")] = None,
    keep: Keep = "start",
) -> None:
    """Print a few examples as the model gets them, with their targets, special tokens and cuts."""
    from infeed.cli import inputs
    from infeed.cli.show import policy_of, print_examples

    policy = policy_of(inputs.lengths("--pack", pack), inputs.lengths("--max-length", max_length), keep)
    print_examples(inputs.paths(data), options, policy, first, examples)


@app.command()
@_reads_data
def prepare(
    options: dict[str, Any],
    data: Data,
    output: Annotated[str, Option("--output", "-o", metavar="DIR", help="A new, empty or prepared folder or URL.")],
    engine: Annotated[str | None, Option(metavar="NAME", help="ray spreads the work over a Ray cluster.")] = None,
) -> None:
    """Convert and tokenise data into Arrow files that open at once. A killed run continues."""
    from infeed.cli import folders, inputs
    from infeed.sources.prepare import prepare

    options |= {"engine": engine} if engine else {}
    folders.print_prepared(prepare(inputs.paths(data), output, **options), options)


@cache.callback(invoke_without_command=True)
def _cache(context: typer.Context, json: Json = False) -> None:
    """List or clear the cache of converted files."""
    if context.invoked_subcommand is None:
        list_cache(json)


@cache.command("list")
def list_cache(json: Json = False) -> None:
    """List the entries."""
    from infeed.cli import folders

    folders.print_cache(json)


@cache.command("clear")
def clear_cache(
    keys: Annotated[list[str] | None, Argument(metavar="KEY", help="As listed. Default: all.")] = None,
) -> None:
    """Delete entries. Each is built again when it is next needed."""
    from infeed.cli import folders

    folders.clear_cache(keys or [])


def _explain(error: Exception) -> str:
    """The message, with the flags for the Python arguments that it names."""
    message = str(error) or "There is not enough memory."
    names = re.findall(_ARGUMENTS, message)
    known = ["--" + _SINGULAR.get(name, name).replace("_", "-") for name in names]
    unnamed = [flag for flag in dict.fromkeys(known) if flag not in message]
    return message + (f" (On the command line: {', '.join(unnamed)}.)" if unnamed else "")


def _tell(kind: str, message: str) -> None:
    print(f"{kind}: {printable(message)}", file=sys.stderr)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command and exit: with 0, with 1 for bad input, or with 2 for bad usage."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # such as that PyTorch is not installed
    warn = functools.cache(lambda message: _tell("Warning", message))  # Each policy of a comparison may give the same.
    errors: Any = DiscreetStream(sys.stderr, sys.argv[1:] if arguments is None else arguments)
    with redirect_stderr(errors), warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: warn(str(message))
        try:
            app(arguments, prog_name="infeed")
        except (ValueError, TypeError, OSError, ImportError, MemoryError) as error:
            _tell("Error", _explain(error))
            raise SystemExit(1) from None
        except Exception:  # Python would print it only once standard error hides nothing.
            sys.stderr.write(traceback.format_exc())
            raise SystemExit(1) from None
