import pytest

from downhill import graph

pytensor = pytest.importorskip("pytensor")


def load(monkeypatch, version):
    monkeypatch.setattr(pytensor, "__version__", version)
    return graph._load.__wrapped__("pytensor")


@pytest.mark.parametrize("version", ["2.9.1", "2.37.0"])
def test_an_old_pytensor_is_refused_by_version(monkeypatch, version):
    with pytest.raises(ImportError, match=rf"2\.38 to 3\.x, and found {version}; upgrade"):
        load(monkeypatch, version)


@pytest.mark.parametrize("version", ["4.0.0", "0+untagged.1.gabc", "unknown"])
def test_an_unknown_pytensor_is_tried_with_a_warning(monkeypatch, version):
    with pytest.warns(UserWarning, match=r"2\.38 to 3\.x, and found"):
        assert load(monkeypatch, version).name == "pytensor"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("version", ["2.38.0", "3.0.7", "3.12.0rc1"])
def test_a_known_pytensor_loads_in_silence(monkeypatch, version):
    assert load(monkeypatch, version).name == "pytensor"
