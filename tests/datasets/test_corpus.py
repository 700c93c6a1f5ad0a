import os
import unicodedata

import pytest

from mmcore.datasets.corpus import read_corpus


def create_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def list_probes(root):
    return [
        (t.subject, t.session, t.audio and t.audio.name, t.image and t.image.name)
        for t in read_corpus(root).probes
    ]


@pytest.mark.parametrize(
    ("name", "subject"),
    [
        ("A11.jpg", "A"),
        ("anna_2.wav", "anna"),
        ("Anna Lee (2).JPG", "Anna Lee"),
        ("p01-3.WAV", "p01"),
        ("anna.flac", "anna"),
        ("=1+1_2.png", "=1+1"),
        ("Мария 7.png", "Мария"),
        ("Vid_1.mp4", "Vid"),
        ("Copeland 2.jpg", "Copeland"),
        ("Anna_IMG_1234.HEIC", "Anna"),
        ("p01_20260301_101510.m4a", "p01"),
        ("2026-03-01 Anna 2.jpg", "Anna"),
    ],
)
def test_flat_directory_parses_the_subject_from_the_file_name(tmp_path, name, subject):
    assert read_corpus(create_files(tmp_path, name)).subjects == (subject,)


def test_matching_stems_are_paired_and_other_files_are_single_probes(tmp_path):
    create_files(tmp_path, "p1/s1/a.wav", "p1/s1/a.png", "p1/s1/b.wav", "p1/s2/b.png", "p2/c.png")
    assert list_probes(tmp_path) == [
        ("p1", "s1", "a.wav", "a.png"),
        ("p1", "s1", "b.wav", None),
        ("p1", "s2", None, "b.png"),
        ("p2", None, None, "c.png"),
    ]


def test_no_matching_stems_gives_the_cartesian_product(tmp_path):
    create_files(tmp_path, "A1.wav", "A2.wav", "A3.png", "A4.png")
    assert [probe[2:] for probe in list_probes(tmp_path)] == [
        (audio, image) for audio in ("A1.wav", "A2.wav") for image in ("A3.png", "A4.png")
    ]


def test_hidden_and_system_files_are_ignored(tmp_path):
    expected = list_probes(create_files(tmp_path, "anna/a.wav", "anna/a.JPG"))
    ignored = [".DS_Store", "anna/._a.wav", "anna/Thumbs.db", "notes.txt", "__MACOSX/anna/b.wav"]
    create_files(tmp_path, *ignored, ".trash/b.png")
    (tmp_path / "anna/loop").symlink_to(tmp_path)
    assert list_probes(tmp_path) == expected


def test_names_are_normalized_to_nfc(tmp_path):
    create_files(tmp_path, "José1.wav", unicodedata.normalize("NFD", "José1.png"))
    (probe,) = read_corpus(tmp_path).probes
    assert probe.subject == "José"
    assert probe.audio
    assert probe.image


def test_non_utf8_name_is_escaped(tmp_path):
    try:
        create_files(tmp_path, os.fsdecode(b"Jos\xe91.wav"))
    except (OSError, UnicodeError):
        pytest.skip("this file system only takes Unicode names")
    assert read_corpus(tmp_path).subjects == ("Jos\\xe9",)


def test_invalid_directory_error_names_the_path(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        read_corpus(tmp_path / "absent")
    with pytest.raises(ValueError, match="no recordings, images or videos"):
        read_corpus(create_files(tmp_path, "notes.txt"))
    with pytest.raises(NotADirectoryError, match=r"notes\.txt"):
        read_corpus(tmp_path / "notes.txt")
    with pytest.raises(ValueError, match=r"1\.wav: the name gives no subject"):
        read_corpus(create_files(tmp_path, "1.wav"))


def test_ambiguous_layout_warns(tmp_path):
    (create_files(tmp_path, "anna/a.wav") / "ben").mkdir()
    with pytest.warns(UserWarning, match="ben: skipped"):
        assert read_corpus(tmp_path).subjects == ("anna",)
    with pytest.warns(UserWarning, match=r"mixes two layouts: cover\.png"):
        read_corpus(create_files(tmp_path, "ben/a.wav", "cover.png"))


@pytest.mark.parametrize(
    ("name", "n_subjects", "n_probes"),
    [("course", 4, 400), ("paired", 16, 32), ("faces", 40, 200), ("speakers", 34, 340)],
)
def test_subject_and_probe_counts_of_real_corpora(data, name, n_subjects, n_probes):
    corpus = read_corpus(data / name / "test")
    assert (len(corpus.subjects), len(corpus.probes)) == (n_subjects, n_probes)


@pytest.mark.parametrize(
    "name",
    [
        "Anna_1 (1).png",
        "Anna_1(1).png",
        "Anna_1 (1) (2).png",
        "Anna_1 copy.png",
        "Anna_1 copy 2.png",
        "Anna_1 - Copy.png",
        "Anna_1 - Copy (2).png",
        "Anna_1 - Copy - Copy.png",
        "Anna_1 (1) - Kopie.png",
        "Anna_1 - 副本.png",
        "Anna_1 (another copy).png",
        "Copy of Anna_1.png",
        "Anna_1 (Ben's conflicted copy 2026-03-01).png",
        "Anna_1.sync-conflict-20260301-101510-ABCDEF7.png",
        "Anna_1-DESKTOP-4F7GH2K.png",
        "Anna_1-edited.png",
        "Anna_1~2.png",
        "Anna_1.jpg.png",
        "anna_4.png",
        "ANNA 4.png",
        "Anna_4 .png",
        "Anna_20260301_101510.png",
        "Anna_20260301_101510123 (1).png",
        "Anna 2026-03-01 at 10.15.10\N{NARROW NO-BREAK SPACE}AM.png",
        "Anna-2026-03-01T10-15-10Z.png",
        "Anna 01.03.2026.png",
        "20260301_101510_Anna.png",
    ],
)
def test_copy_marks_case_and_timestamps_add_no_subject(tmp_path, name):
    corpus = read_corpus(create_files(tmp_path, "Anna_2.png", "Ben_1.png", name))
    assert [record.subject for record in corpus.images] == ["Anna", "Anna", "Ben"]


def test_windows_batch_rename_keeps_numbered_subjects_apart(tmp_path):
    create_files(tmp_path, "p01 (1).png", "p01 (2).png", "p02 (1).png")
    assert read_corpus(tmp_path).subjects == ("p01", "p02")


@pytest.mark.parametrize(
    "names",
    [("Anna_1.png", "Anna Lee_1.png"), ("Anna.png", "Anna Lee.png"), ("s1_1.png", "s10_1.png")],
)
def test_name_that_extends_another_is_a_distinct_subject(tmp_path, names):
    assert len(read_corpus(create_files(tmp_path, *names)).subjects) == 2


@pytest.mark.parametrize(
    "names",
    [
        ("Anna_1.png", "Anna_1 2.png"),
        ("Anna_1.png", "Anna_2_small.png"),
        ("Anna_1.png", "Anna_beach.png"),
        ("p01.png", "p01_2.png"),
        ("Anna_1 (1).png",),
        ("Anna/1.png", "anna/1.png"),
        ("Anna/1.png", "Anna copy/1.png"),
        ("Anna/1.png", "Anna (1)/1.png"),
        ("Anna Lee/1.png", "Anna_Lee/1.png"),
    ],
)
def test_ambiguous_names_are_an_error_that_names_them(tmp_path, names):
    if len(list(create_files(tmp_path, *names).iterdir())) < len(names):
        pytest.skip("this file system ignores case")
    with pytest.raises(ValueError, match="may be") as raised:
        read_corpus(tmp_path)
    assert all(name.split("/")[0] in str(raised.value) for name in names)


@pytest.mark.parametrize(
    "name",
    [
        "IMG_1234.HEIC",
        "IMG_E1234 (1).JPG",
        "DSC01234.JPG",
        "PXL_20260301_101510123.MP.jpg",
        "IMG-20260301-WA0001.jpg",
        "20260301_101510.mp4",
        "WhatsApp Audio 2026-03-01 at 10.15.10.opus",
        "New Recording 3.m4a",
        "Screenshot 2026-03-01 101510.png",
        "0F8FAD5B-D9CB-469F-A165-70867728950E.jpeg",
    ],
)
def test_device_name_is_never_a_subject(tmp_path, name):
    with pytest.raises(ValueError, match="the name gives no subject"):
        read_corpus(create_files(tmp_path, "Anna_1.png", name))
    (tmp_path / "Anna_1.png").unlink()
    with pytest.warns(UserWarning, match="not in a subject's directory"):
        assert read_corpus(create_files(tmp_path, "Anna/1.png")).subjects == ("Anna",)


def test_renamed_copy_stays_paired(tmp_path):
    create_files(tmp_path, "Anna_1.wav", "Anna_1 (1).png", "Anna_2.wav", "anna_2.png")
    assert [probe[2:] for probe in list_probes(tmp_path)] == [
        ("Anna_1.wav", "Anna_1 (1).png"),
        ("Anna_2.wav", "anna_2.png"),
    ]


def test_video_is_one_probe_and_a_live_photo_is_its_image(tmp_path):
    create_files(tmp_path, "a/1.mp4", "a/1.jpg", "a/IMG_0001.JPG", "a/IMG_0001.MOV", "b/s/2.MOV")
    with pytest.warns(UserWarning, match=r"IMG_0001\.MOV: skipped"):
        corpus = read_corpus(tmp_path)
    assert [(p.subject, p.session, (p.image or p.video).name) for p in corpus.probes] == [
        ("a", None, "1.jpg"),
        ("a", None, "IMG_0001.JPG"),
        ("a", None, "1.mp4"),
        ("b", "s", "2.MOV"),
    ]


def write_files(root, contents):
    create_files(root, *contents)
    for name, content in contents.items():
        (root / name).write_text(content)
    return root


def test_identical_files_count_once_for_a_subject(tmp_path):
    contents = {"a/1.png": "x", "a/1 copy.png": "x", "a/s/best.png": "x", "a/group.png": "g"}
    write_files(tmp_path, contents | {"b/1.png": "y", "b/group.png": "g"})
    with pytest.warns(UserWarning, match="identical to another file"):
        corpus = read_corpus(tmp_path)
    assert [record.source.name for record in corpus.images] == ["1.png", "group.png"] * 2
    assert {record.source.name for record in corpus.redundant} == {"1 copy.png", "best.png"}
    with pytest.warns(UserWarning, match="identical to another file"):
        (record,) = read_corpus(tmp_path, keep_renamed_copies=True).redundant
    assert record.source.name == "1 copy.png"


def test_one_image_may_be_paired_with_several_recordings(tmp_path):
    write_files(tmp_path, {"a1.png": "x", "a2.png": "x", "a1.wav": "y", "a2.wav": "z"})
    assert [probe[2:] for probe in list_probes(tmp_path)] == [
        ("a1.wav", "a1.png"),
        ("a2.wav", "a2.png"),
    ]


def test_copied_subject_directory_is_an_error(tmp_path):
    write_files(tmp_path, {"Anna/1.png": "x", "Anna/2.png": "y", "backup/1.png": "x"})
    with pytest.raises(ValueError, match="every file of 'backup' is identical to one of 'Anna'"):
        read_corpus(tmp_path)


@pytest.mark.parametrize(
    ("link", "target"), [("latest", "Anna"), ("A", "Anna/s"), ("cover.png", "Anna/s/1.png")]
)
def test_symlink_alias_adds_no_subject(tmp_path, link, target):
    (write_files(tmp_path, {"Anna/s/1.png": "x"}) / link).symlink_to(target)
    with pytest.warns(UserWarning, match=f"{link}: skipped, because it is a link"):
        assert list_probes(tmp_path) == [("Anna", "s", None, "1.png")]


def test_symlink_to_an_outside_directory_is_a_subject(tmp_path):
    write_files(tmp_path, {"corpus/Anna/1.png": "x", "storage/1.png": "y"})
    (tmp_path / "corpus/Ben").symlink_to("../storage")
    (tmp_path / "corpus/Anna/parent").symlink_to(tmp_path)
    assert [probe[0] for probe in list_probes(tmp_path / "corpus")] == ["Anna", "Ben"]


@pytest.mark.parametrize("link", ["Ben", "Dr. Lee", "Anna/monday", "Anna/2.png", "loop"])
def test_broken_symlink_is_an_error_that_names_it(tmp_path, link):
    (create_files(tmp_path, "Anna/1.png") / "notes.txt").symlink_to("absent")
    assert read_corpus(tmp_path).subjects == ("Anna",)
    (tmp_path / link).symlink_to("loop")
    with pytest.raises(FileNotFoundError, match="broken symbolic link") as raised:
        read_corpus(tmp_path)
    assert raised.value.filename == str(tmp_path / link)


@pytest.mark.parametrize("name", ["Anna/2.DNG", "Anna/.2.HEIC.icloud", "Ben.lnk", "Ben.zip"])
def test_unusable_media_file_is_skipped_with_a_warning(tmp_path, name):
    with pytest.warns(UserWarning, match=f"{name.split('/')[-1]}: skipped"):
        assert len(read_corpus(create_files(tmp_path, "Anna/1.png", name)).probes) == 1
