"""The `optworkers` command. Each subcommand imports what it needs, so that `--help` is quick."""

import gc
import json
import logging
import os
import signal
import sys
import time
from pathlib import Path
from typing import Annotated, NoReturn

import typer

import optworkers
from optworkers._util.lazy import hide_pandas
from optworkers._util.wording import counted
from optworkers.cli import console
from optworkers.errors import ERROR, InputError, RunStoppedError, naming

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

JobFile = Annotated[Path, typer.Argument(metavar="JOB", help="A TOML job file.")]
RunLocation = Annotated[str, typer.Argument(metavar="DIR|URI", help="A run folder.")]
Workers = Annotated[
    int | None,
    typer.Option(
        metavar="N",
        help="Use at most N Ray workers; 0 stays in this process. "
        "By default a small job stays here and a large one uses every core.",
    ),
]
OtherEnd = Annotated[
    float | None, typer.Option(metavar="X", help="Test this in place of the run's own target.")
]
Retry = Annotated[
    str, typer.Option(metavar="STATUSES", help="Solve these rows again, e.g. feasible,unknown.")
]
WaitForWorkers = Annotated[
    float | None,
    typer.Option(
        metavar="SECONDS",
        min=0,
        help="Stop once a cluster has had no worker node for this long. Default: 900.",
    ),
]


def _print_version(asked: bool) -> None:
    if asked:
        print(f"optworkers {optworkers.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Batch optimization on Ray: counterfactuals, projections and anomaly weight search.

    Start with `optworkers demo`. Exit codes: 0 finished; 1 stopped early or some row failed
    (run again to continue); 2 refused before any work.
    """


@app.command()
def demo(
    kind: Annotated[
        str, typer.Argument(metavar="[KIND]", help="counterfactual, projection or anomaly.")
    ] = "counterfactual",
    out: Annotated[
        str | None, typer.Option(metavar="DIR", help="The run folder. Default: demo-KIND.")
    ] = None,
    workers: Workers = None,
) -> None:
    """Write a bundled example job and run it."""
    from optworkers._util.machine import usable_cores
    from optworkers.cli.demo import place_demo

    out = out or f"demo-{kind}"
    job = place_demo(kind, out)
    console.say(f"The example job is {job}. Copy its folder to start your own.")
    if workers is None and kind == "counterfactual":
        workers = min(usable_cores(), 4)  # small as it is, it shows that Ray works here
    run(job, out, workers)


@app.command("compile")
def compile_kernels() -> None:
    """Compile the kernels of every kind of job now, rather than on their first use."""
    from optworkers._jit.cache import cache_folder
    from optworkers.cli.demo import run_every_example

    run_every_example(console.say)
    console.say(f"The kernels are in {cache_folder()}.")


@app.command()
def check(job: JobFile) -> None:
    """Validate a job and its files, and describe the work. Solves nothing."""
    from optworkers.engine.plan import plan_run

    loaded = optworkers.load_job(job)
    with naming(str(job)):
        console.show_plan(job, plan_run(loaded))


@app.command()
def run(
    job: JobFile,
    out: Annotated[str, typer.Option(metavar="DIR|URI", help="The run folder.")],
    workers: Workers = None,
    address: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Join this Ray cluster, from one of its nodes."),
    ] = None,
    retry: Retry = "",
    wait_for_workers: WaitForWorkers = None,
) -> None:
    """Run a job. The same command resumes it."""
    started = time.monotonic()
    try:
        results = optworkers.run(
            job,
            out,
            workers=workers,
            address=address,
            retry=retry,
            progress=True,
            wait_for_workers=wait_for_workers,
        )
    except (KeyboardInterrupt, SystemExit):  # Ray turns a SIGTERM during its start into the latter
        raise RunStoppedError("Interrupted.") from None
    console.show_ending(results, out, time.monotonic() - started)
    if ERROR in results.record["counts"]:
        raise typer.Exit(1)


@app.command()
def submit(
    job: JobFile,
    address: Annotated[
        str, typer.Option(metavar="URL", help="The cluster's Jobs API, e.g. http://HOST:8265.")
    ],
    out: Annotated[
        str, typer.Option(metavar="URI|/DIR", help="The run folder, which every node must reach.")
    ],
    workers: Workers = None,
    retry: Retry = "",
    wait_for_workers: WaitForWorkers = None,
    runtime_env: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A Ray runtime environment, in YAML.")
    ] = None,
    no_wait: Annotated[
        bool, typer.Option("--no-wait", help="Return as soon as the cluster has the job.")
    ] = False,
) -> None:
    """Run a job on a cluster, and follow its log. Ctrl-C stops the job."""
    from optworkers.engine.ray.submit import submit_job

    options = {"retry": retry, "workers": workers, "wait-for-workers": wait_for_workers}
    run_options = [f"--{name}={value}" for name, value in options.items() if value is not None]
    raise typer.Exit(
        submit_job(job, address, out, run_options, runtime_env, wait=not no_wait, say=console.say)
    )


@app.command()
def status(
    location: RunLocation,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")] = False,
) -> None:
    """Show a run's progress and counts, also while it goes on."""
    from optworkers.runs.recovery import read_status

    found = read_status(location)
    if as_json:
        print(json.dumps(found, indent=2))
    else:
        console.show_status(found)


@app.command()
def show(
    location: RunLocation,
    id: Annotated[
        str | None, typer.Argument(metavar="[ID]", help="A value of the job's `id` column.")
    ] = None,
    row: Annotated[
        int | None, typer.Option(metavar="N", help="Instead, a position in the input, from 0.")
    ] = None,
) -> None:
    """Show one row's result in words."""
    console.say(optworkers.open_results(location).show(id, row=row))


@app.command()
def report(
    location: RunLocation,
    to: Annotated[
        str | None, typer.Option(metavar="FILE", help="Default: report.html in the run folder.")
    ] = None,
    by: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="Compare the groups of an input column. Repeatable."),
    ] = None,
) -> None:
    """Write a run's findings as one HTML page that works offline."""
    from optworkers.report import write_report

    console.say(f"Wrote {write_report(optworkers.open_results(location), to, by)}")


@app.command()
def export(
    location: RunLocation,
    to: Annotated[str, typer.Option(metavar="FILE", help="A .csv or .parquet file, or its URI.")],
) -> None:
    """Write a run's results as one flat table."""
    from optworkers.export import export

    results = optworkers.open_results(location)
    console.say(f"Wrote {counted(export(results, to), 'record')} to {to}.")
    if results.record["state"] != "finished":
        console.complain("The run is unfinished, so rows are missing.")


@app.command()
def verify(
    location: RunLocation,
    model: Annotated[
        list[str], typer.Option(metavar="FILE", help="The new model. Repeat it to require several.")
    ],
    to: Annotated[
        str | None,
        typer.Option(
            metavar="FILE", help="Write each answer's verdict to a .csv or .parquet file."
        ),
    ] = None,
    at_least: OtherEnd = None,
    at_most: OtherEnd = None,
) -> None:
    """Check which counterfactuals still hold on a retrained model."""
    results = optworkers.open_results(location)
    if not hasattr(results, "verify"):
        raise InputError(f"Only counterfactuals can be verified, and {location} holds none.")
    ends = {"at_least": at_least, "at_most": at_most}
    target = {key: end for key, end in ends.items() if end is not None}
    verification = results.verify(model, target=target or None)
    if to:
        console.say(f"Wrote {counted(verification.export(to), 'verdict')} to {to}.")
    console.say(str(verification))
    if results.record["state"] != "finished":
        console.complain("The run is unfinished, so rows are missing.")


def main() -> None:
    _tune_process()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    logging.getLogger("optworkers").addHandler(console.Notices())
    try:
        app(prog_name="optworkers")
    except InputError as error:
        _fail(f"Error: {error}", 2)
    except RunStoppedError as error:
        advice = "\nFinished rows are kept. Run the same command to continue."
        _fail(f"Stopped: {error}{advice if error.can_resume else ''}", 1)
    finally:
        gc.freeze()  # spares the interpreter's exit a walk over every object


def _tune_process() -> None:
    """Shorten start-up, in ways that a library must not impose on its caller's process."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    hide_pandas()
    gc.set_threshold(200_000)  # imports make many objects and no garbage


def _fail(message: str, exit_code: int) -> NoReturn:
    console.complain(message)
    sys.exit(exit_code)
