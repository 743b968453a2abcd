import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flawlens import DataError
from training.data.folders import find_datasets, read_dataset
from training.data.samples import Dataset, Sample
from training.data.splits import hold_out
from training.scenarios import SCENARIOS


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def labels(root):
    return {s.path.relative_to(root).as_posix(): dict(s.concepts) for s in read_dataset(root).train}


@pytest.fixture
def folder(tmp_path):
    touch(tmp_path, "good/a.png", "bad/größe.JPG", "bad/c.png")
    return tmp_path


def test_folder_names_are_the_concepts_and_stray_files_are_ignored(tmp_path):
    touch(tmp_path, "Good/a.PNG", "Good/lot 2/b.jpeg", "Riß/c.TIF", "other/d.png", "readme.txt")
    touch(tmp_path, "Good/Thumbs.db", "Good/._a.PNG", "__MACOSX/Good/x.png", "Good/@eaDir/a.PNG/thumb.jpg")
    assert labels(tmp_path) == {
        "Good/a.PNG": {"Riß": False},
        "Good/lot 2/b.jpeg": {"Riß": False},
        "Riß/c.TIF": {"Riß": True},
        "other/d.png": {"Riß": False},
    }


@pytest.mark.parametrize("stray", ["val/a.png", "masks/a.png", "week 2/good/a.png", "models/m/manifest.json"])
def test_a_folder_that_is_no_defect_type_is_refused(folder, stray):
    touch(folder, "model/manifest.json", "model/examples/good-0.jpg")
    assert [concept.name for concept in read_dataset(folder).concepts] == ["bad"]
    touch(folder, stray)
    with pytest.raises(DataError, match=stray.partition("/")[0]):
        read_dataset(folder)


@pytest.mark.parametrize("seed", range(4))
def test_one_large_group_is_not_held_out(tmp_path, seed):
    samples = [Sample(tmp_path / str(n), "good", "ab"[n % 2] if n < 10 else "large") for n in range(200)]
    assert [len(side) for side in hold_out(samples, 40, seed)] == [190, 10]


def test_the_mvtec_test_folder_is_not_trained_on(tmp_path):
    touch(tmp_path / "nut", "train/good/0.png", "test/good/0.png", "test/bent/0.png", "ground_truth/bent/0_mask.png")
    dataset = read_dataset(*find_datasets(tmp_path))
    assert [s.path for s in dataset.train] == [tmp_path / "nut/train/good/0.png"]
    assert {s.kind: s.mask and s.mask.name for s in dataset.test} == {"bent": "0_mask.png", "good": None}


@pytest.mark.parametrize(
    "text",
    [
        "image,crack,rust\ngood/a.png,0,0\nbad/größe.JPG,1,\nbad/c.png,0,1\n",
        "\ufeffImage;crack;rust\r\ngood\\a.png;no;NO\r\nbad\\größe.JPG;Yes;\r\nbad\\c.png;FALSE;TRUE\r\n",
        "Labels, week 3;;\n;;\nimage;crack;rust;\n\nBAD/GRÖßE.jpg; 1,0 ;;\n;;\n./bad/c.png;0;1\n",
        'crack\timage\trust\n1\t"bad/gro\u0308ße.JPG"\n0.0\tbad/c.png\t1\n',
    ],
)
def test_concepts_from_a_spreadsheet(folder, text):
    (folder / "concepts.csv").write_text(text, encoding="utf-8", newline="")
    assert labels(folder) == {
        "good/a.png": {"crack": False, "rust": False},
        "bad/größe.JPG": {"crack": True},
        "bad/c.png": {"crack": False, "rust": True},
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image,crack\nbad/c.png,maybe", "line 2: 'maybe' under 'crack'"),
        ("image,crack\nbad/x.png,1", "line 2: there is no photo 'bad/x.png'"),
        ("image,crack\nbad/c.png,1\nbad/c.png,0", "line 3: an earlier row"),
        ("image,crack\nbad/c.png,1,0", "column that has no name"),
        ("file,crack\nbad/c.png,1", "no header row"),
        ("image,crack,Crack\n", "two columns"),
        ("image,other\nbad/c.png,1", "reserved"),
    ],
)
def test_an_ambiguous_table_names_the_cause(folder, text, message):
    (folder / "concepts.csv").write_text(text)
    with pytest.raises(DataError, match=f"concepts.csv.*{message}"):
        read_dataset(folder)


def test_kinds_are_inferred_and_a_vocabulary_overrules_them(folder):
    (folder / "concepts.csv").write_text("image,crack,intact shell\ngood/a.png,0,1\nbad/c.png,1,0")
    (folder / "vocabulary.csv").write_text("Concept;Description\nCrack;A dark line")
    assert [(c.kind, c.description) for c in read_dataset(folder).concepts] == [
        ("defect", "A dark line"),
        ("normal", "Intact shell"),
    ]
    (folder / "vocabulary.csv").write_text("concept,kind\nintact_shell,defect")
    with pytest.raises(DataError, match="among the good photos"):
        read_dataset(folder)


def test_visa_as_distributed(tmp_path):
    normal, anomaly, mask = (
        "pcb1/Data/Images/Normal/0.JPG",
        "pcb1/Data/Images/Anomaly/0.JPG",
        "pcb1/Data/Masks/Anomaly/0.png",
    )
    touch(tmp_path, normal, anomaly, mask, "split_csv/1cls.csv")
    (tmp_path / "pcb1/image_anno.csv").write_text(
        f'image,label,mask\n{normal},normal,\n{anomaly},"melt,scratch",{mask}\n'
    )
    (tmp_path / "split_csv/1cls.csv").write_text(
        f"object,split,label,image,mask\npcb1,train,normal,{normal},\npcb1,test,anomaly,{anomaly},{mask}\n"
    )
    dataset = read_dataset(*find_datasets(tmp_path))
    assert [(s.path, s.kind) for s in dataset.train] == [(tmp_path / normal, "good")]
    assert [(s.mask, s.concepts) for s in dataset.test] == [(tmp_path / mask, {"melt": True, "scratch": True})]


def test_real_iad_as_distributed(tmp_path):
    def photo(kind, image, mask=None):
        touch(tmp_path / "realiad_1024/usb", image)
        return {"category": "usb", "anomaly_class": kind, "image_path": image, "mask_path": mask}

    index = {
        "meta": {"prefix": "usb/", "normal_class": "OK"},
        "train": [photo("OK", "OK/S0001/c1.jpg")],
        "test": [photo("HS", "NG/HS/S0002/c1.jpg", "NG/HS/S0002/c1.png"), photo("HS", "NG/HS/S0002/c2.jpg")],
    }
    touch(tmp_path, "realiad_jsons/usb.json")
    (tmp_path / "realiad_jsons/usb.json").write_text(json.dumps(index))
    dataset = read_dataset(*find_datasets(tmp_path / "realiad_1024"))
    assert [s.kind for s in (*dataset.train, *dataset.test)] == ["good", "HS", "good"]
    assert dataset.test[0].group == dataset.test[1].group


@given(
    defects=st.lists(st.tuples(st.sampled_from(["crack", "rust"]), st.integers(0, 9)), max_size=40),
    scenario=st.sampled_from(list(SCENARIOS)),
    seed=st.integers(0, 5),
)
def test_scenarios_keep_groups_on_one_side_and_take_what_they_say(tmp_path_factory, defects, scenario, seed):
    root = tmp_path_factory.getbasetemp()
    test = [Sample(root / str(n), kind, f"{kind}{group}") for n, (kind, group) in enumerate(defects)]
    split = SCENARIOS[scenario](Dataset(root, (), (Sample(root / "g", "good", "g"),), tuple(test)), seed)
    assert not {s.group for s in split.train} & {s.group for s in split.test}
    assert {s.kind for s in split.test} == {s.kind for s in test}
    if (wanted := {"good-only": 0, "weakly": 1, "weakly3": 3}.get(scenario)) is not None:
        for kind in {s.kind for s in test}:
            groups = len({s.group for s in test if s.kind == kind})
            assert sum(s.kind == kind for s in split.train) == min(wanted, groups - 1)


def test_a_test_photos_mask_is_not_given_to_a_training_photo_of_the_same_name(tmp_path):
    for name in ("train/good/1.png", "train/crack/0.png", "test/crack/0.png", "ground_truth/crack/0_mask.png"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    dataset = read_dataset(tmp_path)
    assert [bool(sample.mask) for sample in (*dataset.train, *dataset.test)] == [False, False, True]
