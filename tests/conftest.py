import gc
import logging
import os

import pytest

# Tests run side by side, where threads that spin as they wait would starve each other.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


def pytest_collection_modifyitems(config, items):
    """Workers take files in this order. Those that start jobs have few tests and long ones, which
    would keep one worker busy after the others have finished."""

    def starts_jobs(item):
        return bool({"Cgroup", "run_capped", "jobs", "ENVIRONMENT"} & vars(item.module).keys())

    if hasattr(config, "workerinput"):
        items.sort(key=starts_jobs, reverse=True)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and os.environ.get("CI") and not item.get_closest_marker("gpu"):
        report.outcome = "failed"
        report.longrepr = f"CI allows no skip but the GPU's: {report.longrepr}"
    return report


@pytest.fixture(autouse=True)
def _spill_beside_the_test(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TENSORWEIR_SPILL_DIR", str(tmp_path_factory.getbasetemp() / "spill"))


@pytest.fixture(autouse=True)
def _messages_on_stderr(monkeypatch):
    """Whatever an earlier test, or a library that it imported, did to logging."""
    monkeypatch.setattr(logging.root, "handlers", [])
    logging.getLogger("tensorweir").setLevel(logging.INFO)


@pytest.fixture(scope="module", autouse=True)
def _collect_quickly():
    """Tests that collect garbage need not walk what was imported before them."""
    gc.collect()
    gc.freeze()
