"""The ``mmcore`` command: its table of subcommands and its entry point.

Each subcommand imports its dependencies when it runs, so that ``--help`` and ``info`` start
quickly.
"""

import io
import sys
import warnings

import typer

from mmcore.cli import fit, gallery, identification, models, studies, system, trials
from mmcore.cli.terminal import format_error, print_diagnostic

app = typer.Typer(
    help="Identify people by voice and face.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("demo")(studies.evaluate_demo_corpus)
app.command("enroll")(gallery.enroll_subjects)
app.command("add")(gallery.add_subject)
app.command("remove")(gallery.remove_subject)
app.command("list")(gallery.list_subjects)
app.command("identify")(identification.identify_media)
app.command("verify")(identification.verify_claim)
app.command("segment")(identification.segment_recording)
app.command("evaluate")(studies.evaluate_corpus)
app.command("score")(trials.score_trials)
app.command("train")(gallery.train_background)
app.command("fit")(fit.fit_table)
app.command("info")(system.print_system_info)

models_app = typer.Typer()
models_app.callback(invoke_without_command=True)(models.list_models)
models_app.command("download")(models.download_models)
app.add_typer(models_app, name="models")

study_app = typer.Typer(help="Study mixtures that learn from uncertain data.", no_args_is_help=True)
study_app.command("synthetic")(studies.report_synthetic_study)
study_app.command("speakers")(studies.report_speaker_study)
app.add_typer(study_app, name="study")


def main() -> None:
    """Run the command.

    Invalid input prints one error line and exits with status 1. Otherwise each distinct warning
    is printed on one line.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings(record=True) as caught_warnings:
        try:
            app(prog_name="mmcore")
        except (ImportError, MemoryError, OSError, ValueError) as error:
            caught_warnings.clear()
            print_diagnostic("error", format_error(error))
            sys.exit(1)
        finally:
            for message in dict.fromkeys(str(warning.message) for warning in caught_warnings):
                print_diagnostic("warning", message)
