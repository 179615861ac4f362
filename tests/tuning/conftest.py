import pytest


@pytest.fixture
def no_plots(monkeypatch):
    """They take most of a small run's time."""
    monkeypatch.setattr("distrain.sweeps.report.plots.as_image", lambda draw, size: "")
