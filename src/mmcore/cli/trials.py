"""The subcommand that scores a verification trial list."""

import re
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from mmcore.cli.options import (
    BackgroundOption,
    FaceEncoderOption,
    RecipeName,
    RecipeOption,
    VoiceEncoderOption,
)
from mmcore.cli.terminal import print_line, show_progress
from mmcore.report.blocks import format_count

if TYPE_CHECKING:
    from mmcore._types import Floats

_SCORE_LINE = re.compile(rb"\S.* \S.* -?\d+\.\d+\s*")


def score_trials(
    trials_path: Annotated[
        Path, Argument(metavar="TRIALS", help="A VoxCeleb or Kaldi trial list.")
    ],
    output_path: Annotated[Path, Option("--out", metavar="FILE", help="The score file to write.")],
    root_directory: Annotated[
        Path,
        Option("--root", metavar="DIR", help="The files' directory, or a Kaldi data directory."),
    ] = Path(),
    recipe: RecipeOption = RecipeName.robust,
    voice_encoder: VoiceEncoderOption = None,
    face_encoder: FaceEncoderOption = None,
    background_path: BackgroundOption = None,
) -> None:
    """Score a trial list, and print its EER and minDCF."""
    import numpy as np

    from mmcore.datasets.trials import read_trials
    from mmcore.recognizer.recognizer import Recognizer
    from mmcore.report.output import write_file

    _check_score_output(output_path)
    trials = read_trials(trials_path, root_directory)
    recognizer = Recognizer(recipe.value, voice_encoder=voice_encoder, face_encoder=face_encoder)
    with show_progress("Scoring") as progress:
        llrs = recognizer.compare(
            *trials.list_samples(),
            trials.index_pairs,
            background=background_path,
            progress=progress,
        )
    id_pairs = trials.list_id_pairs()
    if len(unscored_rows := np.flatnonzero(np.isnan(llrs))):
        warnings.warn(
            f"{format_count(len(unscored_rows), 'trial')} scored 0, because a side has no "
            f"speech or face, first {' '.join(id_pairs[unscored_rows[0]])}",
            stacklevel=1,
        )
        llrs[unscored_rows] = 0
    lines = (f"{a} {b} {llr:.6f}\n" for (a, b), llr in zip(id_pairs, llrs.tolist(), strict=True))
    write_file(output_path, "".join(lines).encode())
    print_line(f"Scored {format_count(len(llrs), 'trial')} in {output_path}")
    if trials.is_target is not None:
        _print_metrics(llrs[trials.is_target], llrs[~trials.is_target])


def _check_score_output(path: Path) -> None:
    """Raise unless `path` is writable, and is absent, empty or an earlier score file."""
    from mmcore.report.output import check_output_file

    check_output_file(path)
    if path.exists():
        with path.open("rb") as file:
            if (line := file.readline(4096)) and not _SCORE_LINE.fullmatch(line):
                raise FileExistsError(f"{path}: not a score file, so it won't be replaced")


def _print_metrics(targets: "Floats", impostors: "Floats") -> None:
    from mmcore import metrics

    print_line(f"{len(targets):,} target and {len(impostors):,} non-target")
    if len(targets) and len(impostors):
        print_line(f"EER: {metrics.eer(targets, impostors):.2%}")
        for prior in (metrics.TARGET_PRIOR, 0.05):
            cost = metrics.min_dcf(targets, impostors, prior=prior)
            print_line(f"minDCF: {cost:.4f} (target prior {prior:g})")
        print_line(f"Cllr: {metrics.cllr(targets, impostors):.4f}")
