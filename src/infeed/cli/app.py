"""The commands. Each imports what it needs when it runs, so that `--help` is quick."""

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
from infeed.cli.options import Keep, PackLength, PlanOptions, check_count, length_option, load_arguments
from infeed.cli.terminal import DiscreetStream, printable

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
cache = typer.Typer(rich_markup_mode=None)
app.add_typer(cache, name="cache")

_SINGULAR = {"columns": "column", "dims": "dim", "sizes": "size", "classes": "class"}
_ARGUMENTS = (
    r"\b(oversize|remainder|max_length|max_segments|budget|columns|dims|fixed|sizes|margin|unplanned|optional|per_step"
    r"|on_error|storage_options|classes|chat_template|each_turn)="
)

Command = Callable[..., None]
Data = Annotated[
    list[str],
    Argument(metavar="DATA", help="Files, folders, globs or URLs; FIELD=FILE for each of several aligned files."),
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


def _with_groups(**groups: Callable[..., Any]) -> Callable[[Command], Command]:
    """Let parameters of a command stand for groups of options.

    A group is a function or a class whose own parameters are the options. The command gets what it makes of them.
    """
    members = {name: inspect.signature(group).parameters for name, group in groups.items()}

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(**given: Any) -> None:
            made = {name: groups[name](**{key: given.pop(key) for key in keys}) for name, keys in members.items()}
            command(**made, **given)

        own = inspect.signature(command).parameters.items()
        spread = [one for name, whole in own for one in members.get(name, {name: whole}).values()]
        signature = inspect.Signature([one.replace(kind=one.KEYWORD_ONLY) for one in spread])
        run.__signature__ = signature  # type: ignore[attr-defined]
        return run

    return decorate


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
@_with_groups(planning=PlanOptions, reading=load_arguments)
def plan(
    data: Data,
    planning: PlanOptions,
    *,
    mix: Annotated[bool, Option("--mix", help="DATA is a mixture: NAME=DATA for each source, or a file.")] = False,
    weight: Annotated[list[str] | None, Option(metavar="NAME=W", help="A source's weight. Repeatable.")] = None,
    total: Annotated[str | None, Option(metavar="N", help="The length of a mixture's epoch, such as 1e11.")] = None,
    by: Annotated[str | None, Option(metavar="UNIT", help="What weights and total count: tokens or examples.")] = None,
    plot: Annotated[Path | None, Option(metavar="FILE", help="Draw the report, as .png, .svg or .pdf.")] = None,
    json: Json = False,
    reading: dict[str, Any],
) -> None:
    """Report on a policy, or compare those that go by sizes.

    DATA may also be sizes (.npy) or a histogram (CSV with the columns length and count). It is a
    mixture if it ends in .toml, or with --mix, --weight, --total or --by.
    """
    from infeed.cli import inputs, mixtures, report
    from infeed.cli.compare import Comparison

    is_mixture = mix or weight or total or by or data[0].lower().endswith(".toml")
    if plot and is_mixture:
        raise ValueError("--plot draws one source, not a mixture. Leave it out, or plot each source.")
    if plot:
        from infeed.cli.plot import check_target, draw

        check_target(plot)
    if is_mixture:
        reading |= {"total": mixtures.number("--total", total, "--total 1e11")} if total else {}
        subject = mixtures.open_mixture(data, weight or [], reading | ({"by": by} if by else {}))
    else:
        subject = inputs.open_subject(data, reading)
    comparison = Comparison(subject, planning)
    if plot:
        draw(plot, comparison)
    (report.print_json if json else report.print_text)(comparison, inputs.tokenizer_of(reading))


@app.command()
@_with_groups(reading=load_arguments)
def show(
    data: Data,
    *,
    examples: Annotated[int, Option("--examples", "-n", callback=check_count, metavar="N", help="How many.")] = 3,
    first: Annotated[int, Option(metavar="N", help="The number of the first, from 0.")] = 0,
    pack: PackLength = None,
    max_length: Annotated[Any, length_option("Truncate longer examples.")] = None,
    keep: Keep = "start",
    reading: dict[str, Any],
) -> None:
    """Print a few examples as the model gets them, with their targets, special tokens and cuts."""
    from infeed.cli import inputs
    from infeed.cli.show import print_examples

    planning = PlanOptions(pack=pack, max_length=max_length, oversize="truncate", keep=keep)
    print_examples(inputs.paths(data), reading, planning, first, examples)


@app.command()
@_with_groups(reading=load_arguments)
def step(
    data: Data,
    *,
    state: Annotated[Path, Option(metavar="FILE", help="A loader's state as JSON, or a trainer's checkpoint.")],
    step: Annotated[int | None, Option(min=0, metavar="N", help="Of the state's epoch. Default: its next.")] = None,
    shard: Annotated[int | None, Option(metavar="N", help="Only this shard of the step.")] = None,
    json: Json = False,
    reading: dict[str, Any],
) -> None:
    """Print the documents of a step of a run, as text where there is a tokenizer.

    For a mixture, DATA is its file, or NAME=DATA for each source. The state has the run's other settings.
    """
    from infeed.cli import inputs, mixtures
    from infeed.cli.step import print_step, resumed, saved_state
    from infeed.feed.state import read_state

    saved = saved_state(state)
    is_mixture = read_state(saved).kind == "mixture"
    opened = mixtures.open_mixture(data, [], reading).mixture if is_mixture else None
    found = opened or inputs.opened(inputs.paths(data), reading)
    print_step(resumed(found, saved), step, shard, reading, json)


@app.command()
@_with_groups(reading=load_arguments)
def prepare(
    data: Data,
    *,
    output: Annotated[str, Option("--output", "-o", metavar="DIR", help="A new, empty or prepared folder or URL.")],
    engine: Annotated[str | None, Option(metavar="NAME", help="ray spreads the work over a Ray cluster.")] = None,
    no_copy: Annotated[bool, Option("--no-copy", help="Leave token files where they are, and index them.")] = False,
    reading: dict[str, Any],
) -> None:
    """Convert and tokenise data into Arrow files that open at once. A killed run continues."""
    from infeed.cli import folders, inputs
    from infeed.sources.prepare import prepare

    reading |= {"engine": engine} if engine else {}
    folders.print_prepared(prepare(inputs.paths(data), output, copy=not no_copy, **reading), reading)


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
