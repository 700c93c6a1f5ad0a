"""Arguments and options that several subcommands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from mmcore.datasets.names import normalize_name


class RecipeName(StrEnum):
    """The values of ``--recipe``, listed here so that ``--help`` imports no back end."""

    robust = "robust"
    neural = "neural"
    classic = "classic"


TrainDirectoryArgument = Annotated[
    Path, Argument(metavar="TRAIN", help="The corpus directory of the subjects to enroll.")
]
ModelPathArgument = Annotated[
    Path, Argument(metavar="MODEL", help="A model file from mmcore enroll.")
]
OutputDirectoryOption = Annotated[
    Path, Option("--out", metavar="DIR", help="The output directory of the report.")
]
RecipeOption = Annotated[
    RecipeName, Option("--recipe", help="How voices and faces are modeled and fused.")
]
VoiceEncoderOption = Annotated[
    str | None, Option(metavar="ONNX", help="Your own voice embedding network, or a model's name.")
]
FaceEncoderOption = Annotated[
    str | None, Option(metavar="ONNX", help="Your own face embedding network, or a model's name.")
]
BackgroundOption = Annotated[
    Path | None,
    Option("--background", metavar="PATH", help="A file from mmcore train, or a corpus of others."),
]
SubjectArgument = Annotated[
    str, Argument(metavar="NAME", help="The subject's name.", callback=normalize_name)
]
JsonOption = Annotated[bool, Option("--json", help="Print JSON.")]


def _check_prior(value: float) -> float:
    if not 0 <= value < 1:
        raise ValueError(f"--stranger-prior must be from 0 to below 1, not {value}")
    return value


OutOfSetPriorOption = Annotated[
    float,
    Option(
        "--stranger-prior",
        metavar="PROBABILITY",
        help="The prior probability of a subject who is not enrolled. With 0, nobody is unknown.",
        callback=_check_prior,
    ),
]
