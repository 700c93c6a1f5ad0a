"""A format 2 recognizer's gallery and configuration are validated on load."""

import numpy as np
import pytest
from model_edits import load_edits
from synthetic_recipe import RECIPE, generate_portrait, generate_samples, generate_voice

from mmcore import Recognizer, Sample
from mmcore.recognizer.background import ModalityBackground
from mmcore.recognizer.recipes import RECIPES
from mmcore.serialization import models


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_edited_file_with_a_valid_checksum_works_or_is_rejected(monkeypatch):
    monkeypatch.setitem(RECIPES, "synthetic", RECIPE)
    recognizer = Recognizer("synthetic").fit({"a": generate_samples(0), "b": generate_samples(1)})
    # The backgrounds stay in the tree as objects, which no edit enters.
    encode_value, arrays = models._encode_value, []
    monkeypatch.setattr(
        models,
        "_encode_value",
        lambda value, *rest: (
            value if type(value) is ModalityBackground else encode_value(value, *rest)
        ),
    )
    probe = Sample(generate_voice(0, seconds=0.5), generate_portrait(0))
    for model in load_edits(encode_value(recognizer, arrays), arrays):
        assert np.isfinite(model.score([probe]).llr).all()
        usable = Sample(model.voice_ and probe.audio, model.face_ and probe.image)
        model.add_subject("a", usable).remove_subject("a")
        assert "a" not in model.describe_subjects()
