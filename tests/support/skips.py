"""A pytest plugin by which `.ci/test` runs the tests that were skipped again, once their program is there."""

from pathlib import Path

import pytest

from tests.support.optional import MAY_SKIP


def pytest_addoption(parser):
    parser.addoption("--write-skipped", type=Path, help="Append the id of each skipped test to this file.")
    parser.addoption("--only-skipped", type=Path, help="Run only the tests that this file lists.")


def pytest_collection_modifyitems(config, items):
    path = config.getoption("--only-skipped")
    if not path:
        return
    listed = set(path.read_text().splitlines())
    # A module that skips as a whole is listed by its file.
    items[:] = [item for item in items if listed & {item.nodeid, item.nodeid.partition("::")[0]}]
    found = {item.nodeid for item in items}
    lost = [name for name in listed - found if "::" in name]
    if lost:
        raise pytest.UsageError(f"These tests were skipped, and now have other ids: {lost}")


def pytest_sessionfinish(session):
    if hasattr(session.config, "workerinput"):  # a worker of xdist
        return
    terminal = session.config.pluginmanager.get_plugin("terminalreporter")
    skipped = terminal.stats.get("skipped", [])
    path = session.config.getoption("--write-skipped")
    if path:
        with path.open("a") as file:
            file.writelines(f"{report.nodeid}\n" for report in skipped)
    unexcused = [report.nodeid for report in skipped if "CUDA GPU" not in report.longrepr[2]]
    if unexcused and not MAY_SKIP:
        terminal.write_line(f"\nWith SAPWOOD_TEST_ALL, a test may skip only for lack of a GPU: {unexcused}")
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
