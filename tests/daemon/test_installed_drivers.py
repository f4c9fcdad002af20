"""Drivers are found as `importlib.metadata` would find them."""

from importlib import metadata

from tensord_daemon.installed_drivers import import_driver, installed_drivers

UNTIDY = """\
[console_scripts]
other = json:loads

  [tensord.drivers]
# commented = json:dumps
nested=json : JSONDecoder.decode [extra]
native = json:JSONEncoder

[tensord.drivers.more]
later = json:load
"""


def install(folder, info, entry_points):
    (folder / info).mkdir()
    (folder / info / "entry_points.txt").write_bytes(entry_points.replace("\n", "\r\n").encode())


def test_it_agrees_with_the_standard_library_and_the_first_on_the_path_wins(tmp_path, monkeypatch):
    install(tmp_path, "untidy-1.dist-info", UNTIDY)
    install(tmp_path, "old-1.egg-info", "[tensord.drivers]\nold = json:dump\n")
    (tmp_path / "broken-1.dist-info/entry_points.txt").mkdir(parents=True)
    monkeypatch.syspath_prepend(tmp_path)
    entries = metadata.entry_points(group="tensord.drivers")
    assert list(installed_drivers()) == sorted(entries.names)
    assert {"nested", "old", "litert"} < entries.names
    for name in ("nested", "old", "native"):
        assert import_driver(name) is entries[name].load()
    assert import_driver("native").__name__ == "JSONEncoder"
