"""The neural recipe's speed from files to answers, on all cores and with no cache."""

import numpy as np
import pytest
from dlib_encoder import DlibEncoder
from face_corpora import list_files
from neural_figures import require_model
from PIL import Image
from voice_corpora import EVALUATION, is_enrollment_record, list_voice_records

from mmcore import Recognizer, Sample, read_audio
from mmcore.backends.pretrained.store import MODELS, find_model

PHOTOGRAPH_COUNT = 24

pytestmark = pytest.mark.filterwarnings("ignore:.*not calibrated")


def test_photographs(data, compare_speed):
    """Use SFace if it is downloaded, and always dlib's ResNet, which the peer uses too."""
    require_model("yunet")
    paths = [path for path, _ in list_files(data, "portraits", EVALUATION)][:PHOTOGRAPH_COUNT]
    dlib_encoder = DlibEncoder()
    encoders = {"dlib's ResNet": dlib_encoder} | (
        {"SFace": "sface"} if find_model(MODELS["sface"]) else {}
    )

    def run_peer():
        return [dlib_encoder.detect_and_encode(np.array(Image.open(path))) for path in paths]

    for name, encoder in encoders.items():
        recognizer = Recognizer("neural", face_encoder=encoder).fit({"a": [Sample(image=paths[0])]})
        outputs = compare_speed(
            f"{len(paths)} photographs of 480 x 640, {name}",
            lambda recognizer=recognizer: recognizer.score([Sample(image=path) for path in paths]),
            {"face_recognition's steps": run_peer},
            targets={"face_recognition's steps": 2},
            n_rounds=1,
        )
        assert not outputs["mmcore"].no_face.any()


def test_recordings(data, time_functions, record_measurement):
    require_model("campplus")
    records = list_voice_records(data, "audiobooks", EVALUATION)
    corpus = {
        r.subject: [Sample(r.source)] for r in records if is_enrollment_record("audiobooks", r)
    }
    recognizer = Recognizer("neural").fit(corpus)
    paths = [r.source for r in records if not is_enrollment_record("audiobooks", r)][::2]
    duration = sum(len(samples) / rate for samples, rate in map(read_audio, paths))
    jobs = {
        "enroll": lambda: Recognizer("neural").fit({"a": list(map(Sample, paths))}),
        "identify": lambda: recognizer.score(list(map(Sample, paths))),
    }
    seconds, outputs = time_functions(jobs, 1)
    assert not outputs["identify"].no_speech.any()
    for job, elapsed in seconds.items():
        label = f"{job} sentences of {duration / len(paths):.0f} s"
        record_measurement(label, duration / elapsed, "x real time", at_least=50)
