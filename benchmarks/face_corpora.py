"""The face corpora, split by subject: even positions in sorted order train, odd ones test."""

from importlib.resources import files
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from sklearn.datasets import load_sample_images

from mmcore.datasets.records import MediaRecord
from mmcore.recognizer.config import RecognizerConfig
from mmcore.recognizer.inputs import Source
from mmcore.recognizer.sources import SourceReader

SCENE_FILES = ["grass.png", "motorcycle_left.png", "moon.png", "ihc.png", "page.png", "retina.jpg"]

PATTERNS = {
    "portraits": "*/*/*.jpg",
    "videos": "*/*.mp4",
    "wild": "*/*.jpg",
    "faces": "*/*/*.pgm",
    "paired": "*/*/*/*.png",
    "course": "*/*.jpg",
}


def get_subject(corpus, relative_path):
    parts = Path(relative_path).parts
    if corpus == "course":
        return parts[1][0]
    return parts[1] if corpus in ("faces", "paired") else parts[0]


def list_files(data, corpus, parity=None):
    """Return (path, subject) pairs of the subjects at even (0) or odd (1) positions, or all."""
    root = data / corpus
    paths = sorted(root.glob(PATTERNS[corpus]))
    pairs = [(path, get_subject(corpus, path.relative_to(root))) for path in paths]
    subjects = sorted({subject for _, subject in pairs})
    selected = subjects if parity is None else subjects[parity::2]
    return [pair for pair in pairs if pair[1] in selected]


def list_face_records(data, corpus, parity=None):
    """Return `list_files` as records. Only `portraits` and `paired` have sessions."""
    has_sessions = corpus in ("portraits", "paired")
    return [
        MediaRecord(subject, path.parent.name if has_sessions else None, path)
        for path, subject in list_files(data, corpus, parity)
    ]


def read_face(source):
    """Return the image and the most prominent face of a file or an array, or None.

    A clip gives the better of two frames.
    """
    kind = "video" if isinstance(source, Path) and source.suffix == ".mp4" else "image"
    reader = SourceReader.from_encoders(RecognizerConfig(video_frame_count=2), None, None)
    views = reader.read_face_views(Source(kind, source))
    return views[0].encoder_input if views else None


def is_enrollment(corpus, path):
    if corpus == "portraits":
        return path.parent.name == "light0"
    if corpus == "paired":
        return path.parent.name == "s01"
    if corpus in ("videos", "wild"):
        return path.stem in {"videos": "015", "wild": "0123"}[corpus]
    return "train" in path.parts[-4:]


def load_scenes():
    """Return photographs without faces that the verifier was not trained on."""
    images = list(load_sample_images().images)
    images += [np.asarray(Image.open(files("skimage") / "data" / name)) for name in SCENE_FILES]
    return [Image.fromarray(image).convert("RGB") for image in images]


def paste_on_scene(path, scene, rng):
    """Scale a photograph by 0.5 to 0.9, tilt it up to 15 degrees and put it on 1,200 x 900."""
    image = Image.open(path).convert("RGBA")
    image = ImageOps.scale(image, rng.uniform(0.5, 0.9))
    image = image.rotate(rng.uniform(-15, 15), Image.Resampling.BILINEAR, expand=True)
    canvas = scene.resize((1200, 900))
    corner = rng.integers(np.subtract(canvas.size, image.size) + 1)
    canvas.paste(image, tuple(corner.tolist()), image)
    return np.asarray(canvas)


def add_margin(path):
    """Add 10% of each side's length around a crop, in mid-grey."""
    image = Image.open(path).convert("L")
    return np.asarray(ImageOps.expand(image, (image.width // 10, image.height // 10), fill=128))


def tilt_crop(path):
    image = Image.open(path).convert("L")
    return np.asarray(image.rotate(20, Image.Resampling.BILINEAR, fillcolor=128))


def cut_non_faces(scenes, count, rng):
    """Yield random parts of the scenes, from the size of a face crop to that of a photograph."""
    for index in range(count):
        scene = scenes[index % len(scenes)]
        size = (np.array(scene.size) * rng.uniform(0.3, 1)).astype(int)
        corner = rng.integers(scene.size - size + 1)
        part = scene.crop((*corner.tolist(), *(corner + size).tolist()))
        yield np.asarray(part.resize([(92, 112), (250, 250), (640, 480)][index % 3]))
