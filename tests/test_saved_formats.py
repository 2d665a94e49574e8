"""Every kind of model that a release saved opens with the same numbers."""

import dataclasses
import json
import zipfile
from pathlib import Path

import pytest
from data.make_saved_models import make_data, read_values
from numpy.testing import assert_allclose

import linfer as lf
from linfer.io import schema
from linfer.io.archive import FORMAT_VERSION

ARCHIVE_DIRECTORY = Path(__file__).parent / "data" / "saved"
ARCHIVES = {path.stem: zipfile.ZipFile(path) for path in sorted(ARCHIVE_DIRECTORY.glob("*.zip"))}
EXPECTED = {version: json.loads(archive.read("expected.json")) for version, archive in ARCHIVES.items()}


@pytest.mark.filterwarnings("ignore::linfer.RankWarning")
@pytest.mark.parametrize(("version", "name"), [(version, name) for version in EXPECTED for name in EXPECTED[version]])
def test_saved_model_reproduces_its_values(version, name, tmp_path):
    loaded = lf.load(ARCHIVES[version].extract(f"{name}.linfer", tmp_path))
    loaded.save(tmp_path / "again.linfer")
    for fit in (loaded, lf.load(tmp_path / "again.linfer")):
        actual = read_values(name, fit, make_data())
        for key, expected in EXPECTED[version][name].items():
            assert_allclose(actual[key], expected, rtol=1e-7, atol=1e-10, err_msg=key)


def test_archives_cover_the_current_format_and_every_tag():
    documents = ""
    for archive in ARCHIVES.values():
        for name in archive.namelist()[:-1]:
            documents += zipfile.ZipFile(archive.open(name)).read("model.json").decode()
    assert f"version{FORMAT_VERSION}" in ARCHIVES
    assert [tag for tag in schema.ENTRIES if f'"class": "{tag}"' not in documents] == ["NaturalParameter"]


@pytest.mark.parametrize("tag", [tag for tag, entry in schema.ENTRIES.items() if dataclasses.is_dataclass(entry.type)])
def test_schema_entry_lists_every_field_of_its_class(tag):
    entry = schema.ENTRIES[tag]
    fields = {field.name for field in dataclasses.fields(entry.type)}
    assert fields - set(entry.unsaved) == set(entry.fields.values())
